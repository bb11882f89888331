"""What several families share: rows, tiling, and `Quantized` and cache arguments."""
