"""The delta rule and the short convolution."""
