"""Gated DeltaNet's kernels, under the names by which engines import them."""
