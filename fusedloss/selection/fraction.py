"""What a caller meant by a fraction of the items, given that it has been rounded to binary on its way here."""

from .scalars import SameScalar, ceil, log10, nearest_whole, where

_FLOAT64_ERROR = 1e-14  # Enough for a few float64 operations.
_FLOAT32_ERROR = 2**-24


def read_fraction(alpha: SameScalar) -> tuple[SameScalar, SameScalar | float]:
    """Return the fraction that ``alpha`` stands for, and the relative error that may be left in it.

    ``np.float32(0.1)`` and ``torch.tensor(0.1).item()`` arrive as the float 0.10000000149011612. Only its bits show
    that it has been a float32: it has no more than 24, and more than a simple binary fraction such as 3/8.
    If a decimal of three digits rounds to it, that decimal is restored.
    """
    was_float32 = (_to_bits(alpha, 24) == alpha) & (_to_bits(alpha, 12) != alpha) & (alpha > 2**-126)
    if was_float32 is False:
        return alpha, _FLOAT64_ERROR

    steps = 10.0 ** (3 - ceil(log10(alpha)))
    decimal = _to_step(alpha, steps)
    is_decimal = abs(decimal - alpha) <= alpha * _FLOAT32_ERROR
    # 1 minus a float32 confidence level has the rounding error of a number near 1, which leaves fewer places.
    complement = _to_step(alpha, where(steps < 1e4, steps, 1e4))
    is_complement = (_to_step(alpha, 2.0**24) == alpha) & (abs(complement - alpha) <= _FLOAT32_ERROR / 2)
    # So many items out of a power of two can be close to a decimal by chance, and must stay as they are.
    restore = was_float32 & (is_decimal | is_complement) & (_to_step(alpha, 2.0**20) != alpha)
    fraction = where(restore, where(is_decimal, decimal, complement), alpha)
    return fraction, where(was_float32 & (fraction == alpha), _FLOAT32_ERROR, alpha * 0 + _FLOAT64_ERROR)


def _to_bits(number: SameScalar, bits: int) -> SameScalar:
    """Round to so many significant bits, by adding a number so large that the rest fall off float64's 53."""
    large = number * 2.0 ** (53 - bits)
    return (large + number) - large


def _to_step(number: SameScalar, steps_in_one: SameScalar | float) -> SameScalar:
    return nearest_whole(number * steps_in_one) / steps_in_one
