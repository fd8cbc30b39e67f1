"""Bad input: the message of each error, on every way in, and that nothing is launched or changed."""

import math

import numpy as np
import pytest
import torch

import fusedloss
from bench.analysis import offline
from fusedloss import AdaptiveRobustLoss, CVaRLoss, functional, nn, special
from fusedloss.kernels import device

from ..families import INF, loss, module, names, usual

X = torch.zeros(4, 3, device="cpu")
META = X.to("meta")


def raises(message):
    return pytest.raises((ValueError, TypeError), match=message)


BAD_TENSORS = [
    ({"target": X[:, 0]}, r"same rank, got y_pred of shape \[4, 3\] and target of shape \[4\].*reshape it to \[4, 1\]"),
    ({"target": X[:2]}, r"equal sizes, or size 1.*\[4, 3\].*\[2, 3\]"),
    ({"y_pred": X.long()}, "y_pred must have dtype float16, bfloat16, float32 or float64, got torch.int64"),
    ({"target": X.cfloat()}, "target must have dtype .* got torch.complex64"),
    ({"y_pred": X.to_sparse()}, "y_pred must be a dense tensor.*to_dense"),
    ({"target": X.numpy()}, "target must be a tensor, got ndarray.*as_tensor"),
    ({"target": None}, "target must be a tensor, got NoneType"),
    ({"target": META}, "target must be on the device of y_pred, cpu, got meta"),
    ({"mask": X[0]}, r"mask must line up with the leading axes.*got shape \[3\]; reshape it to \[1, 3\]"),
    ({"mask": META}, "mask must be on the device"),
    ({"mask": [1, 0, 1, 1]}, "mask must be a tensor, got list"),
    ({"weights": torch.ones(4, 3, 2)}, r"weights must line up.*it needs shape \[4, 3\]"),
    ({"weights": 2.0}, "weights must be a tensor, got float"),
    ({"weights": X.to_sparse()}, "weights must be a dense tensor"),
]
BAD_OPTIONS = [
    ({"reduction": "avg"}, "reduction must be one of 'none', 'sum', 'mean', got 'avg'"),
    ({"reduction": ["sum"]}, "reduction must be one of"),
    ({"backend": "cuda"}, "backend must be one of 'auto', 'torch', 'triton', got 'cuda'"),
    ({"group": "world"}, "group must be a torch.distributed process group or None, got str"),
    ({"dim": 2}, r"dim must be within \[-2, 1\] for inputs of rank 2, got 2"),
    ({"dim": (1, -1)}, "dim must name each axis once"),
    ({"dim": ()}, "dim must name at least one axis"),
    ({"dim": 1.0}, "dim must be an int or a tuple of ints, got 1.0"),
    ({"dim": 1, "reduction": "none"}, "dim=1 needs reduction='mean' or 'sum'"),
    ({"normalize": "valid", "reduction": "sum"}, "normalize='valid' needs reduction='mean', got reduction='sum'"),
    ({"normalize": "count"}, "normalize must be 'weights', 'valid', 'numel', a number or a 0-d tensor, got 'count'"),
    ({"normalize": math.nan}, "normalize must be a finite number, got nan"),
    ({"normalize": 1e-60}, "normalize must be 0 or of a size within"),
    ({"normalize": True}, "normalize must be a real number or a tensor, got bool"),
    ({"normalize": X[0]}, r"normalize must be a 0-d tensor, got shape \[3\]"),
    ({"normalize": META[0, 0]}, "normalize must be on the device"),
]
WAYS_IN = {
    "function": lambda options, tensors: functional.huber_loss(**tensors, **options),
    "module": lambda options, tensors: fusedloss.CauchyLoss(**options)(**tensors),
    "adaptive": lambda options, tensors: AdaptiveRobustLoss(**options)(**tensors),
    "CVaRLoss": lambda options, tensors: CVaRLoss(**options)(**tensors),
}


def assert_refused(way, options, tensors, message):
    def call():
        with raises(message):
            WAYS_IN[way]({"backend": "triton"} | options, {"y_pred": X, "target": X} | tensors)

    # A good call first, so that the error does not depend on a cold cache.
    assert offline.launches_of(lambda: WAYS_IN[way]({"backend": "triton"}, {"y_pred": X, "target": X}))
    assert offline.launches_of(call) == []


@pytest.mark.parametrize(("tensors", "message"), BAD_TENSORS)
@pytest.mark.parametrize("way", WAYS_IN)
def test_bad_tensors(way, tensors, message):
    assert_refused(way, {}, tensors, message)


@pytest.mark.parametrize(
    ("way", "options", "message"),
    [
        (way, *bad)
        for way in WAYS_IN
        for bad in BAD_OPTIONS
        if way != "CVaRLoss" or not {"dim", "normalize"} & set(bad[0])
    ],
)
def test_bad_options(way, options, message):
    assert_refused(way, options, {}, message)


def bad_values(family, name):
    if name in ("quantile", "expectile"):
        return [1.001, -0.1, math.nan]
    if name == "alpha":
        return [INF, math.nan]
    return [-1, math.nan] + [0.0] * (name != "beta") + [INF] * (family not in ("huber", "quantile_huber"))


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_bad_parameters(family, backend):
    for i, name in enumerate(names(family)):
        bad = [(value, f"{name} must be .*, got {value!r}") for value in bad_values(family, name)]
        bad += [(value, f"{name} must be a real number or a tensor") for value in ("1", None, True, 1j, [1.0])]
        for value, message in bad:
            with raises(message):
                loss(family, X, X, *usual(family)[:i], value, *usual(family)[i + 1 :], backend=backend)
            if (family, value) != ("cauchy", None):
                with raises(message):
                    module(family, **{name: value})
            kept = module(family)
            with raises(message):
                setattr(kept, name, value)
            assert getattr(kept, name) == usual(family)[i]
        with raises(rf"{name} must have one element, or the rank.*reshape it to \[4, 1\]"):
            module(family, **{name: X[:, 0]}, backend=backend)(X, X)
        with raises(f"{name} must be on the device"):
            module(family, **{name: META}, backend=backend)(X, X)


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_numbers_beyond_float32(backend):
    for c in (1e-50, 1e50):
        with raises(r"c must be within .* for torch.float32 arithmetic.*use float64"):
            functional.cauchy_loss(X, X, c, backend=backend)
        assert functional.cauchy_loss(X.double(), X, c, backend=backend) == 0
    assert functional.huber_loss(X, X + 4, 1e300, backend=backend) == 8
    assert functional.quantile_loss(X, X + 4, 1 - 1e-12, backend=backend).item() == pytest.approx(4)
    assert functional.huber_loss(X, X + 4, np.float32(2), normalize=np.int64(12), backend=backend) == 6


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fusedloss.CauchyLoss(1.0, 1.0), "scale is another name for c, so give only one"),
        (lambda: fusedloss.CauchyLoss(scale=-1), "scale must be positive and finite, got -1"),
        (lambda: fusedloss.CauchyLoss(10**400), "c must be positive and finite"),
        (lambda: functional.l1_loss(X, X, normalize=10**400), "normalize must be 0 or of a size within"),
        (lambda: fusedloss.CauchyLoss().rho(X.long()), "r must have dtype"),
        (lambda: fusedloss.CauchyLoss().psi([1.0]), "r must be a tensor"),
        (lambda: fusedloss.CauchyLoss(reduction="sum")(X, X, normalize=3), "normalize=3 needs reduction='mean'"),
        (lambda: AdaptiveRobustLoss(alpha_min=-1), "alpha_min must be at least 0.*got -1"),
        (lambda: AdaptiveRobustLoss(alpha_max=2.5), "alpha_max must be at most 2, got 2.5"),
        (lambda: AdaptiveRobustLoss(alpha_min=1, alpha_max=1), "alpha_min must be below alpha_max"),
        (lambda: AdaptiveRobustLoss(3.0), r"alpha_init must be within \[0.0, 2.0\], got 3.0"),
        (lambda: AdaptiveRobustLoss(scale_init=0), "scale_init must be finite and above"),
        (lambda: AdaptiveRobustLoss(shape=3), "shape must be a tuple of positive sizes"),
        (lambda: AdaptiveRobustLoss(shape=(3,))(X, X), r"got shape \[3\]; reshape it to \[1, 3\]"),
        (lambda: AdaptiveRobustLoss().to("meta")(X, X), "must be on the device of y_pred, cpu, got meta"),
        (lambda: AdaptiveRobustLoss(X + 3), r"alpha_init must be within \[0.0, 2.0\], got 3.0"),
        (lambda: AdaptiveRobustLoss(scale_init=X), "scale_init must be finite and above"),
        (lambda: AdaptiveRobustLoss(META), "alpha_init must hold values"),
        (lambda: AdaptiveRobustLoss(X[0], shape=(3, 3)), r"alpha_init must .* to shape \[3, 3\], got shape \[3\]"),
        (lambda: AdaptiveRobustLoss(X, X[:2] + 1), r"scale_init must .* to shape \[4, 3\], got shape \[2, 3\]"),
        (lambda: functional.huber_loss(META, META, X + 1), "delta must be on the device of y_pred, meta, got cpu"),
        (lambda: CVaRLoss(0), "alpha must be above 0 and at most 1, got 0"),
        (lambda: CVaRLoss(torch.ones(2)), "alpha must be a number or a tensor of one element, got shape .2."),
        (lambda: CVaRLoss(torch.nn.Parameter(torch.tensor(0.1))), "alpha sets a count and cannot be learned"),
        (lambda: functional.cvar(X, torch.tensor(1)), "alpha must have dtype float16"),
        (lambda: functional.cvar(X, torch.tensor(0.1, device="meta")), "alpha must be on the CPU or on the inputs'"),
        (lambda: functional.cvar(X, 0.1, dim=9), "dim must be within .* got 9"),
        (lambda: functional.cvar(X, 0.1, dim=()), "dim must name at least one axis"),
        (lambda: functional.trimmed_mean(X, 1), "trim must be at least 0 and below 1, got 1"),
        (lambda: functional.trimmed_mean(X, "0.1"), "trim must be a real number or a tensor, got str"),
        (lambda: functional.trimmed_mean(X, 0.1, lower=-0.1), "lower must be at least 0 and below 1, got -0.1"),
        (lambda: functional.trimmed_mean(X, 0.7, lower=0.3), r"trim \+ lower must be below 1"),
        (lambda: functional.trimmed_mean(X, 0.1, dim=1.0), "dim must be an int or a tuple of ints"),
        (lambda: functional.trimmed_mean(X, 0.1, dim=0, group=object()), "group .* does not go with dim"),
        (lambda: functional.robust_scale(X, X, dim=(0, 0)), "dim must name each axis once"),
        (lambda: functional.robust_scale([1.0], X), "y_pred must be a tensor, got list"),
        (lambda: CVaRLoss(base_loss="l2"), "base_loss must be one of 'mse', .*got 'l2'"),
        (lambda: CVaRLoss(base_loss=AdaptiveRobustLoss()), "base_loss must be a name.*got AdaptiveRobustLoss"),
        (lambda: CVaRLoss(over="pixel"), "over must be one of 'sample', 'element', 'within_sample', got"),
        (lambda: CVaRLoss(tail="floor"), "tail must be one of 'ceil', 'exact'"),
        (lambda: CVaRLoss(delta=-1), "delta must be positive"),
        (lambda: functional.cvar(X), "exactly one of alpha and k"),
        (lambda: functional.cvar(X, 0.1, k=2), "exactly one of alpha and k"),
        (lambda: functional.cvar(X, 1.5), "alpha must be above 0 and at most 1, got 1.5"),
        (lambda: functional.cvar(X, math.nan), "alpha must be above 0"),
        (lambda: functional.cvar(X, k=0), "k must be at least 1, got 0"),
        (lambda: functional.cvar(X, k=2.0), "k must be an integer, got float"),
        (lambda: functional.cvar(X, 0.1, reduction="none"), "reduction must be one of 'mean', 'sum', got 'none'"),
        (lambda: functional.cvar(X.long(), 0.1), "losses must have dtype"),
        (lambda: functional.cvar(X, 0.1, X[0]), "mask must line up"),
        (lambda: nn.functional.mse_loss(X.long(), X.long()), "input must have dtype .* got torch.int64"),
        (lambda: nn.functional.mse_loss(X.cfloat(), X), "input must have dtype"),
        (lambda: nn.functional.l1_loss(X, X, weight=X[0]), r"weight must have the shape of input, \[4, 3\], got \[3\]"),
        (lambda: nn.functional.huber_loss(X, X, delta=0), "delta must be positive"),
        (lambda: nn.SmoothL1Loss(beta=-1)(X, X), "beta must be finite and at least 0, got -1"),
        (lambda: nn.MSELoss(reduction="avg")(X, X), "reduction must be one of"),
        (lambda: nn.MSELoss()(X, META), "target must be on the device"),
        (lambda: special.huber(1, X, where=X > 0), "where and dtype go with NumPy's inputs only"),
        (lambda: special.huber(1, 2, dtype=int), "dtype must be float32 or float64, got int64"),
        (lambda: special.huber(1, [1j]), "r must hold real numbers"),
        (lambda: special.huber(X[:, 0], X), r"delta and r must broadcast, got shapes \[4\] and \[4, 3\]"),
        (lambda: special.pseudo_huber(1, X.cfloat()), "r must have dtype"),
        (lambda: special.huber(1, X, out=X[0]), "out must have the result's shape"),
    ],
)
def test_other_errors(call, message):
    with raises(message):
        call()


@pytest.mark.interpreted
def test_the_triton_backend_never_falls_back(monkeypatch, small_tiles):
    monkeypatch.setattr(device, "INTERPRETED", False)
    for call in (
        *(lambda way=way: way({"backend": "triton"}, {"y_pred": X, "target": X}) for way in WAYS_IN.values()),
    ):
        with raises("backend='triton' needs CUDA tensors, or CPU tensors with TRITON_INTERPRET=1"):
            call()
