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
    was_float32 = _fits(significand, 24) and not _fits(significand, 12)
    complements_float32 = _fits(math.frexp(1 - alpha)[0], 24)
    if not was_float32 and not complements_float32:
        return alpha, _FLOAT64_ERROR
    # So many items out of a power of two can be close to a short decimal by chance.
    short = None if _fits(alpha, 20) else round(alpha, 3 - math.ceil(math.log10(alpha)))
    if was_float32 and short and abs(short - alpha) <= alpha * _FLOAT32_ERROR:
        return short, _FLOAT64_ERROR
    # 1 minus a float32 level has the rounding error of a number near 1, and may have lost any number of bits.
    decimal = round(alpha, 4)
    distance = abs(decimal - alpha)
    if decimal and complements_float32 and 0 < distance <= _FLOAT32_ERROR * (0.5 if alpha < 0.5 else 1):
        # Where that may be chance, the error lets a whole number of items stay whole under either reading.
        return decimal, _FLOAT64_ERROR if decimal == short else distance / decimal + _FLOAT32_ERROR
    return alpha, _FLOAT32_ERROR if was_float32 else _FLOAT64_ERROR


def _fits(number: float, binary_places: int) -> bool:
    return number * 2**binary_places % 1 == 0
