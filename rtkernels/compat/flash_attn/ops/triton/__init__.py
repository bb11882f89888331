"""The ops that flash-attn writes in Triton."""
