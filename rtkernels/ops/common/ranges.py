"""The check of an option that has a least and a greatest value, and the limits of integers."""

MAX_INT32, MAX_INT64 = 2**31 - 1, 2**63 - 1


def check_range(name: str, value: float, least: float, most: float) -> None:
    if not least <= value <= most:
        raise ValueError(f"{name} is {value}; expected {least} to {most}")
