"""Fit the polynomial tables. Run `python tools/fit_tables.py > fusedloss/core/tables.py`."""

import textwrap
from collections.abc import Callable
from typing import NamedTuple

import mpmath as mp

mp.mp.dps = 40
Function = Callable[[mp.mpf], mp.mpf]

# Largest relative error of a fit, for half-precision, float32 and float64 results.
TOLERANCES = (2e-5, 1e-7, 2e-16)


class Polynomial(NamedTuple):
    meaning: str
    function: Function
    # The interval of the fit, in units of the reach.
    interval: tuple[float, float]
    # For each precision, how far from 0 the polynomial is used. Beyond it a closed form cancels little enough.
    reach: tuple[float, float, float] = (1, 1, 1)
    tolerances: tuple[float, float, float] = TOLERANCES


# The hypergeometric forms do not cancel near 0.
POLYNOMIALS = {
    "LOG1P": Polynomial("log(1 + x) / x", lambda x: mp.hyp2f1(1, 1, 2, -x), (0, 1), (0.0625, 0.4, 0.25)),
    "EXPREL": Polynomial("(exp(x) - 1) / x", lambda x: mp.hyp1f1(1, 2, x), (-1, 1), (0.1, 0.35, 0.35)),
    "EXP_TAIL": Polynomial("(exp(-x) - 1 + x) / x^2", lambda x: mp.hyp1f1(1, 3, -x) / 2, (-1, 1), (0.4, 1, 1)),
    # These two serve only Barron's slope by alpha, whose bounds are wider.
    "EXP": Polynomial("exp(x)", mp.exp, (-1, 1), tolerances=(3e-5, 1e-6, 1e-13)),
    "EXP_NEGATIVE": Polynomial("exp(x)", mp.exp, (-1, 0), tolerances=(3e-5, 1e-6, 1e-13)),
    "LOG_COSH": Polynomial("log(cosh(sqrt(x))) / x", lambda x: mp.log(mp.cosh(mp.sqrt(x))) / x, (1e-20, 1)),
    "TANH": Polynomial("tanh(sqrt(x)) / sqrt(x)", lambda x: mp.tanh(mp.sqrt(x)) / mp.sqrt(x), (1e-20, 1)),
}

# log Z is singular at both ends of [0, 2]. A logarithm of the distance to each end smooths it.
LOG_Z_MARGINS = (0.1, 1e-6)
LOG_Z_TERMS = 40


def shortest_fit(function: Function, start: float, end: float, tolerance: float) -> tuple[float, ...]:
    """The Chebyshev interpolant of least degree within `tolerance`, highest power first."""
    points = [(x, function(x)) for x in mp.linspace(start, end, 200)]
    for terms in range(2, 40):
        coefficients = mp.chebyfit(function, [start, end], terms)
        if max(abs(mp.polyval(coefficients, x) / y - 1) for x, y in points) < tolerance:
            return tuple(map(float, coefficients))
    raise ArithmeticError("no fit of under 40 terms")


def log_partition(alpha: mp.mpf) -> mp.mpf:
    """log of the integral of exp(-rho) for Barron's rho, 0 < alpha < 2."""
    b = 2 - alpha
    breaks = [0, *(mp.mpf(10) ** k for k in range(-5, 25))]
    return mp.log(2 * mp.quad(lambda x: mp.exp(-b / alpha * mp.expm1(alpha / 2 * mp.log1p(x * x / b))), breaks))


def fit_log_partition() -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The map from alpha to (-1, 1), and the Chebyshev coefficients of log Z there."""
    low, high = LOG_Z_MARGINS
    start, end = mp.log(low / (2 + high)), mp.log((2 + low) / high)
    # The ends stay just inside (-1, 1), where the slope of acos is finite.
    middle, radius = (start + end) / 2, (end - start) / 2 * (1 + mp.mpf("1e-6"))
    angles = [mp.pi * (k + 0.5) / LOG_Z_TERMS for k in range(LOG_Z_TERMS)]
    odds = [mp.exp(middle + radius * mp.cos(angle)) for angle in angles]
    values = [log_partition((z * (2 + high) - low) / (1 + z)) for z in odds]
    series = [
        (2 if k else 1) * mp.fdot(values, [mp.cos(k * angle) for angle in angles]) / LOG_Z_TERMS
        for k in range(LOG_Z_TERMS)
    ]
    return (low, high, float(middle), float(radius)), tuple(map(float, series))


def main() -> None:
    print('"""Written by tools/fit_tables.py; do not edit.\n')
    print("A table holds one polynomial each for half-precision, float32 and float64 results, highest power first.")
    print('"""\n\n# fmt: off')
    for name, (meaning, function, (start, end), reach, tolerances) in POLYNOMIALS.items():
        varies = len(set(reach)) > 1
        print(f"# {meaning} on [{round(start)}, {end}]" + (" times the reach" if varies else ""))
        if varies:
            print(f"{name}_REACH = {tuple(map(float, reach))}")
        precisions = zip(reach, tolerances, strict=True)
        print_table(name, [shortest_fit(function, start * x, end * x, tolerance) for x, tolerance in precisions])
    print("# (low, high, middle, radius), then the Chebyshev series of log Z, lowest order first, in")
    print("# (log((alpha + low) / (2 - alpha + high)) - middle) / radius")
    print_table("LOG_Z", list(fit_log_partition()))


def print_table(name: str, rows: list[tuple[float, ...]]) -> None:
    print(f"{name} = (")
    for row in rows:
        print(textwrap.fill(f"{row},", 120, initial_indent="    ", subsequent_indent="     ", break_on_hyphens=False))
    print(")")


if __name__ == "__main__":
    main()
