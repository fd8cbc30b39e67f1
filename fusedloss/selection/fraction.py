"""What a caller meant by a fraction of the items, given that it has been rounded to binary on its way here."""

import math

_FLOAT64_ERROR = 1e-14  # Enough for a few float64 operations.
_FLOAT32_ERROR = 2**-24


def read_fraction(alpha: float) -> tuple[float, float]:
    """Return the fraction that ``alpha`` stands for, and the relative error that may be left in it.

    ``np.float32(0.1)`` and ``torch.tensor(0.1).item()`` arrive as the float 0.10000000149011612. Only its bits show
    that it has been a float32: it has no more than 24, and more than a simple binary fraction such as 3/8. If a decimal
    of three digits rounds to it, that decimal is restored.
    """
    significand = math.frexp(alpha)[0]
    if not _fits(significand, 24) or _fits(significand, 12):
        return alpha, _FLOAT64_ERROR
    # So many items out of a power of two can be close to a decimal by chance, and must stay as they are.
    if not _fits(alpha, 20):
        places = 3 - math.ceil(math.log10(alpha))
        decimal = round(alpha, places)
        if abs(decimal - alpha) <= alpha * _FLOAT32_ERROR:
            return decimal, _FLOAT64_ERROR
        # 1 minus a float32 confidence level has the rounding error of a number near 1, which leaves fewer places.
        decimal = round(alpha, min(places, 4))
        if _fits(alpha, 24) and abs(decimal - alpha) <= _FLOAT32_ERROR / 2:
            return decimal, _FLOAT64_ERROR
    return alpha, _FLOAT32_ERROR


def _fits(number: float, binary_places: int) -> bool:
    return number * 2**binary_places % 1 == 0
