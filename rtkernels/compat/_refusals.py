"""The one way to turn down an argument that the original library accepts."""

from typing import NoReturn


def refuse(call: str, argument: str, instead: str) -> NoReturn:
    """Give all three as literals: a test finds them, and holds docs/compat.md's table to them."""
    raise ValueError(f"rtkernels' {call} does not take {argument}: {instead}")
