"""A cover of families, dtypes, layouts and options, at sizes that fill several warps and programs."""

# ruff: noqa: C408

import torch

import fusedloss
from fusedloss.catalog import FAMILIES

from .families import module, names, usual
from .test_random_calls import FLOATS, LAYOUTS

unaligned, transposed = LAYOUTS["unaligned"], LAYOUTS["transposed"]
padded, channels_last = LAYOUTS["padded rows"], LAYOUTS["rolled axes"]


def first_row(x):
    return x[:1].clone()


def first_column(x):
    return x[..., :1].clone()


def odd_rows(x):
    """Rows of odd length that all begin where a vector does."""
    return torch.nn.functional.pad(x, (0, -x.shape[-1] % 8))[..., : x.shape[-1]]


# The loss's shape, the layouts of y_pred and target, the shapes of the other tensors, and the options.
CALLS = {
    "odd length": dict(shape=(40_003,)),
    "dense mask and weights": dict(shape=(30_001,), mask=(30_001,), weights=(30_001,)),
    "unaligned": dict(shape=(25_000,), y_pred=unaligned, parameters=()),
    "transposed target": dict(shape=(150, 200), target=transposed, mask=(150, 200)),
    "transposed y_pred, elementwise": dict(shape=(131, 77), y_pred=transposed, reduction="none"),
    "channels last": dict(shape=(5, 16, 16, 20), y_pred=channels_last, mask=(5, 1, 16, 20), parameters=(1, 16, 1, 1)),
    "few channels": dict(shape=(6, 3, 40, 44), weights=(6,), parameters=(1, 3, 1, 1)),
    "long rows": dict(shape=(3, 20_001), dim=1, weights=(3, 20_001)),
    "rows of odd length": dict(shape=(9, 2501), y_pred=odd_rows, target=odd_rows, dim=1, mask=(9, 2501)),
    "means of short rows": dict(shape=(3001, 7), dim=1, weights=(3001, 7)),
    "short rows, row mask": dict(shape=(7001, 3), mask=(7001,), weights=(7001,)),
    "short rows, column parameters": dict(shape=(2501, 9), target=first_column, parameters=(1, 9)),
    "short rows, column means": dict(shape=(6002, 3), dim=0, mask=(6002, 3)),
    "short planes": dict(shape=(701, 5, 6), weights=(1, 5), parameters=(1, 1, 6), mask=(701,)),
    "short rows in samples": dict(shape=(3, 2008, 5), dim=(1, 2), mask=(3, 2008), parameters=(3, 1, 1)),
    "columns": dict(shape=(900, 40), dim=0, target=padded, reduction="sum"),
    "broadcast y_pred": dict(shape=(300, 130), y_pred=first_row, weights=(300,), normalize="numel"),
    "outer and inner axes": dict(shape=(40, 5, 136), dim=(0, 2), parameters=(40, 1, 1), normalize=torch.tensor(3)),
    "a parameter for each element": dict(shape=(33, 515), y_pred=padded, parameters=(33, 515)),
    "worst samples": dict(shape=(40, 1027), over="sample", mask=(40, 1027)),
    "worst short rows": dict(shape=(5003, 3), over="sample"),
    "worst elements": dict(shape=(40, 1027), over="element", mask=(40, 1027)),
    "worst of each sample": dict(shape=(9, 4, 516), over="within_sample", y_pred=transposed, mask=(9, 1, 516)),
    "trimmed samples": dict(shape=(40, 1027), over="sample", trim=0.2, weights=(40,)),
    "trimmed in short rows": dict(shape=(2003, 9), over="within_sample", trim=0.3, mask=(2003, 9)),
}
LOSSES = [*FAMILIES, "adaptive"]
# Every loss meets every dtype, and so does every call. A ranked loss takes no adaptive loss.
COVER = [
    ("barron" if name == "adaptive" and "over" in CALLS[call] else name, dtype, call)
    for i, call in enumerate(CALLS)
    for j, dtype in enumerate(FLOATS)
    for name in [LOSSES[(i + 3 * j) % len(LOSSES)]]
]


def make_call(name, dtype, call, backend):
    """A module, and the keyword arguments to call it with."""
    options = dict(CALLS[call])
    shape, extent = options.pop("shape"), options.pop("parameters", None)
    inputs = {key: options.pop(key, torch.clone)(2 * torch.randn(shape, dtype=dtype)) for key in ("y_pred", "target")}
    if "mask" in options:
        inputs["mask"] = torch.rand(options.pop("mask")) < 0.8
    if "weights" in options:
        inputs["weights"] = torch.rand(options.pop("weights"), dtype=dtype, requires_grad=True)
    if "trim" in options:
        loss = fusedloss.TrimmedLoss(base_loss=module(name), **options, backend=backend)
    elif "over" in options:
        loss = fusedloss.CVaRLoss(0.2, module(name), **options, backend=backend)
    elif name == "adaptive":
        loss = fusedloss.AdaptiveRobustLoss(shape=extent or (), **options, backend=backend)
        with torch.no_grad():
            loss.latent_alpha.normal_(0, 2), loss.latent_scale.normal_()
    else:
        values = () if extent is None else usual(name)
        learned = (torch.nn.Parameter(value * (torch.rand(extent) + 0.5)) for value in values)
        loss = module(name, **dict(zip(names(name), learned, strict=False)), **options, backend=backend)
    return loss.to(inputs["y_pred"].device, torch.promote_types(dtype, torch.float32)), inputs
