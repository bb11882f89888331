"""A small inference engine for Llama and Qwen models, on rtkernels alone. See generate.py."""
