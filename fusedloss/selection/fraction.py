"""What a caller meant by a fraction of the items, given that it has been rounded to binary on its way here.

``csrc/fraction.cuh`` is the twin of this file.
"""

from ..core.arithmetic import magnitude
from .scalars import Scalar, ceil, log10, nearest_whole, significand, where, widened

_FLOAT64_ERROR = 1e-14  # Enough for a few float64 operations.
_FLOAT32_ERROR = 2**-24
_LEAST_DECIMAL = 1e-19  # Three digits of anything less need a power of ten that float64 does not hold.


def items_in(fraction: Scalar, n: Scalar) -> Scalar:
    """``fraction * n``, made whole if only rounding keeps it from that: 0.07 * 100 is 7.000000000000001."""
    meant, error = read_fraction(fraction)
    product = meant * n
    whole = nearest_whole(product)
    return where(magnitude(product - whole) <= product * error, whole, product)


def read_fraction(alpha: Scalar) -> tuple[Scalar, Scalar]:
    """Return the fraction that ``alpha``, from 0 to 1, stands for, and the relative error that may be left in it.

    ``np.float32(0.1)`` and ``torch.tensor(0.1)`` arrive as 0.10000000149011612. Only its bits show that it has been a
    float32: it has no more than 24, and more than a simple binary fraction such as 3/8. If a decimal of three digits
    rounds to it, that decimal is restored.
    """
    alpha = widened(alpha)
    bits = significand(alpha)
    was_float32 = (_beyond(bits, 24) == 0) & (_beyond(bits, 12) != 0)
    complements_float32 = _beyond(significand(1 - alpha), 24) == 0
    if was_float32 is False and complements_float32 is False:
        return alpha, _FLOAT64_ERROR

    short = _rounded(alpha, 3 - ceil(log10(where(alpha > _LEAST_DECIMAL, alpha, _LEAST_DECIMAL))))
    # So many items out of a power of two can be close to a short decimal by chance.
    short = where(_beyond(alpha, 20) == 0, 0.0, short)
    is_short = was_float32 & (magnitude(short - alpha) <= alpha * _FLOAT32_ERROR)

    # 1 minus a float32 level has the rounding error of a number near 1, and may have lost any number of bits.
    decimal = _rounded(alpha, 4)
    distance = magnitude(decimal - alpha)
    is_near = (distance > 0) & (distance <= _FLOAT32_ERROR * where(alpha < 0.5, 0.5, 1.0))
    is_complement = complements_float32 & (decimal > 0) & is_near
    # Where that may be chance, the error lets a whole number of items stay whole under either reading.
    doubt = where(decimal == short, _FLOAT64_ERROR, distance / where(decimal > 0, decimal, 1.0) + _FLOAT32_ERROR)

    meant = where(is_complement, decimal, alpha)
    error = where(is_complement, doubt, where(was_float32, _FLOAT32_ERROR, _FLOAT64_ERROR))
    return where(is_short, short, meant), where(is_short, _FLOAT64_ERROR, error)


def _beyond(number: Scalar, binary_places: int) -> Scalar:
    """0 if ``number`` has no more than so many binary places."""
    return number * 2**binary_places % 1


def _rounded(number: Scalar, decimal_places: Scalar) -> Scalar:
    scale = 10.0**decimal_places
    return nearest_whole(number * scale) / scale
