"""Quantizing and dequantizing, alone and as the last step of other row kernels."""
