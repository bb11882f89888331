"""Helpers that run on the host."""


def next_positive_power_of_2(x: int) -> int:
    """The least power of two that is not below `x`, and at least 1."""
    return 1 << (max(x, 1) - 1).bit_length()
