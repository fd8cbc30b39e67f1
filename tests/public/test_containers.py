"""`fusedloss.special` treats containers, subclasses and `out=` as SciPy's ufuncs do."""

import pickle

import numpy as np
import pytest
import scipy.special
import torch

from fusedloss import special

R = np.array([[0.5, -9999, 3], [-2, 0, 7]])


@pytest.fixture(params=["huber", "pseudo_huber"])
def pair(request):
    return getattr(special, request.param), getattr(scipy.special, request.param)


class Tagged(np.ndarray):
    pass


class Ranking(np.ndarray):
    __array_priority__ = 20


class Yielding(np.ndarray):
    __array_priority__ = -5


class Wrapping:
    """No array, but one that converts and wraps."""

    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return np.asarray(self.values, dtype)

    def __array_wrap__(self, array, context=None, return_scalar=False):
        return Wrapping(array)


class Unpacking(np.ndarray):
    """The subclass of NumPy's guide, which unpacks its arguments and calls the inherited method."""

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        inputs = [x.view(np.ndarray) if isinstance(x, Unpacking) else x for x in inputs]
        return np.asanyarray(super().__array_ufunc__(ufunc, method, *inputs, **options)).view(type(self))


class UnpackingChild(Unpacking):
    pass


KINDS = {
    "number": lambda x: float(x.flat[0]),
    "scalar": lambda x: np.float32(x.flat[0]),
    "list": np.ndarray.tolist,
    "array": np.copy,
    "masked": lambda x: np.ma.masked_array(x, x == x.max(), fill_value=-1),
    "masked float32": lambda x: np.ma.masked_array(x[0], [0, 1, 0], np.float32),
    "nothing masked": np.ma.masked_array,
    "masked 0-d": lambda x: np.ma.masked_array(x.flat[0], False),
    "masked constant": lambda x: np.ma.masked,
    "matrix": lambda x: x.view(np.matrix),
    "subclass 0-d": lambda x: np.array(x.flat[0]).view(Tagged),
    "wrapping": Wrapping,
    **{cls.__name__: lambda x, cls=cls: x.view(cls) for cls in (Tagged, Ranking, Yielding, Unpacking, UnpackingChild)},
}


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, np.ma.MaskedArray):
        np.testing.assert_array_equal(found.mask, expected.mask, strict=True)
    tolerance = 2e-6 if np.asarray(expected).dtype == np.float32 else 1e-13
    np.testing.assert_allclose(np.asarray(found), np.asarray(expected), rtol=tolerance, strict=True)


@pytest.mark.parametrize("first", KINDS)
def test_every_pair_of_kinds(first, pair):
    for second in KINDS:
        assert_same(*(function(KINDS[first](abs(R) + 1), KINDS[second](R)) for function in pair))


@pytest.mark.parametrize("r", ["array", "masked", "number"])
@pytest.mark.parametrize("out", ["array", "masked", "nothing masked", "Tagged", "matrix"])
@pytest.mark.parametrize("options", [{}, {"where": R > 0}, {"dtype": np.float32}], ids=["all", "where", "dtype"])
def test_out(out, r, options, pair):
    outs = [KINDS[out](-R.astype(options.get("dtype", float))) for _ in pair]
    for function, array in zip(pair, outs, strict=True):
        assert function(1.5, KINDS[r](R), out=array, **options) is array
    assert_same(*outs)


def test_what_scipy_refuses_is_refused(pair):
    class Unwilling:
        __array_ufunc__ = None

    class Declining:
        def __array_ufunc__(self, *args, **options):
            return NotImplemented

    calls = [(R, Unwilling()), (Declining(), R), (1, R, R.tolist()), (1, R, R.astype(int)), (1, R, R[0].copy())]
    for arguments in (*calls, (1, "a")):
        with pytest.raises((TypeError, ValueError)) as expected:
            pair[1](*arguments)
        with pytest.raises(TypeError if isinstance(expected.value, TypeError) else ValueError):
            pair[0](*arguments)
    for function in pair:
        with pytest.raises(ValueError, match="tuple"):
            function(1, R, out=(R.copy(), R.copy()))


def test_a_lazy_container_can_store_the_call(pair):
    class Lazy:
        def __array_ufunc__(self, ufunc, method, *inputs):
            return pickle.dumps(ufunc)

    assert_same(pickle.loads(pair[0](1, Lazy()))(2, R), pair[1](2, R))


def test_pandas(pair):
    pd = pytest.importorskip("pandas")
    series, frame = pd.Series([0.5, 3, -4], list("abc"), name="r"), pd.DataFrame(R, columns=list("xyz"))
    for delta, r in [(1, series), (pd.Series([1.0, 2], list("cb")), series), (1, series.astype("Float64").shift())]:
        pd.testing.assert_series_equal(*(function(delta, r) for function in pair))
    for delta in (1.5, frame.abs().iloc[::-1]):
        pd.testing.assert_frame_equal(*(function(delta, frame) for function in pair))
    pd.testing.assert_index_equal(*(function(1, pd.Index([0.5, 3])) for function in pair), check_exact=False)


def test_xarray(pair):
    xr = pytest.importorskip("xarray")
    r = xr.DataArray(R, {"x": [1, 2], "y": [5, 6, 7]}, name="r")
    for arguments in [(1, r), (xr.DataArray([1.0, 2], {"x": [2, 1]}), r), (1, r.to_dataset())]:
        xr.testing.assert_allclose(*(function(*arguments) for function in pair), rtol=1e-13)


def test_a_mask_is_never_dropped_for_a_tensor():
    with pytest.raises(TypeError, match=r"r has masked entries.*r.filled"):
        special.huber(torch.tensor(1.0), np.ma.masked_equal(R, -9999))
