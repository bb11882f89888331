"""A small inference engine for Llama, Qwen2 and Qwen3, on rtkernels alone. See generate.py."""
