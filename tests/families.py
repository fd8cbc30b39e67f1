"""Each family's textbook ρ in mpmath, and the parameter values to test it at. A new family needs one row here."""

import mpmath as mp

from fusedloss.catalog import FAMILIES

INF = float("inf")


def _huber(r, delta):
    return r * r / 2 if abs(r) <= delta else delta * (abs(r) - delta / 2)


def _tilt(r, level):
    return 1 - level if r < 0 else level


def _barron(r, alpha, scale):
    square, b = (r / scale) ** 2, abs(alpha - 2)
    if alpha == 2:
        return square / 2
    if alpha == 0:
        return mp.log(1 + square / 2)
    if alpha == -INF:
        return 1 - mp.exp(-square / 2)
    return b / alpha * ((square / b + 1) ** (alpha / 2) - 1)


_SCALES = [(1.3,), (1e-12,), (3e11,)]
_LEVELS = [(0.3,), (1e-4,), (0.999,)]
_SHAPES = [0.7, -INF, -1e7, -300, -2, -1e-3, 0, 1e-6, 0.999, 1, 1.5, 1.99, 2 - 1e-6, 2, 2.001, 4, 40]

# name: (ρ, parameter sets). Tests that need only one set take the first.
TEXTBOOK = {
    "mse": (lambda r: r * r, [()]),
    "l1": (abs, [()]),
    "huber": (_huber, [*_SCALES, (INF,)]),
    "smooth_l1": (lambda r, beta: _huber(r, beta) / beta if beta else abs(r), [*_SCALES, (0.0,)]),
    "pseudo_huber": (lambda r, delta: delta**2 * (mp.sqrt(1 + (r / delta) ** 2) - 1), _SCALES),
    "cauchy": (lambda r, c: mp.log(1 + (r / c) ** 2), _SCALES),
    "tukey_biweight": (lambda r, c: c**2 / 6 * (1 - max(1 - (r / c) ** 2, 0) ** 3), _SCALES),
    "barron": (
        _barron,
        [(alpha, 1.3) for alpha in _SHAPES] + [(0.5, 1e-6), (-2, 3e5), (1.9, 3e5), (-0.56, 1e-12), (-1, 53.0)],
    ),
    "log_cosh": (lambda r, scale: mp.log(mp.cosh(scale * r)), _SCALES),
    "charbonnier": (lambda r, eps: mp.sqrt(r * r + eps * eps), _SCALES),
    "quantile": (lambda r, q: max(q * r, (q - 1) * r), _LEVELS),
    "expectile": (lambda r, tau: 2 * _tilt(r, tau) * r * r, _LEVELS),
    "quantile_huber": (
        lambda r, q, delta: _tilt(r, q) * _huber(r, delta),
        [(0.3, 1.3), (0.999, 1e-6), (1e-3, 5e4)],
    ),
}


def usual(family):
    return TEXTBOOK[family][1][0]


def names(family):
    return [parameter.name for parameter in FAMILIES[family].module.family.parameters]


def loss(family, y_pred, target, *parameters, **options):
    """The family's function, at its usual parameters unless others are given."""
    return FAMILIES[family].function(y_pred, target, *(parameters or usual(family)), **options)


def module(family, **options):
    return FAMILIES[family].module(**dict(zip(names(family), usual(family), strict=True)) | options)
