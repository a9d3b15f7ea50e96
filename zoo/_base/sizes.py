"""Sizes to pad to. Each new one costs a compilation."""


def power_of_two(least: int) -> int:
    return 1 << (max(least, 1) - 1).bit_length()
