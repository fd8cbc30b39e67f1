"""Random calls on every backend against the float64 reference. `--draws` and `--draw-seed` make a long run."""

import contextlib
import math

import hypothesis
import torch
from hypothesis import strategies as st

import fusedloss
from fusedloss.catalog import FAMILIES
from fusedloss.testing import TOLERANCES

from . import interpreter
from .conftest import DEVICE
from .families import INF, names

FLOATS = [torch.float32, torch.float16, torch.bfloat16, torch.float64]
# Every number is a short binary fraction, so that each dtype holds the inputs and the residuals exactly.
PARAMETERS = {
    "alpha": [-INF, -2, 0, 0.5, 1, 1.75, 3],
    "quantile": [0.125, 0.5, 0.875],
    "expectile": [0.125, 0.5, 0.875],
    "beta": [0, 0.5, 2],
}
SCALES = [0.5, 1.25, 4]
# These round nothing on such inputs, so CVaR meets the same ties in every dtype.
EXACT = ["mse", "l1", "huber", "quantile", "expectile", "quantile_huber"]

LAYOUTS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "rolled axes": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1) if x.dim() > 2 else x,
    "every other": lambda x: torch.stack([x, x], -1)[..., 0],
    "unaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "padded rows": lambda x: torch.cat([x, x], -1)[..., : x.shape[-1]] if x.dim() else x,
    "expanded": lambda x: x[:1].expand_as(x) if x.dim() else x,
}


class Call:
    """One drawn call. Hypothesis picks its structure, and a seeded generator fills in the numbers."""

    def __init__(self, draw):
        self.draw = draw
        self.generator = torch.Generator().manual_seed(draw(st.integers(0, 2**16)))
        self.family = self.pick(list(FAMILIES))
        sizes = st.sampled_from([2, 3, 1, 4, 5, 8, 16, 67, 0])
        self.shape = shape = draw(st.lists(sizes, max_size=4).filter(lambda s: math.prod(s) <= 420))
        extent = self.extent(rarely=True)
        other = [n if m != n else self.pick([n, n, n, 1]) for n, m in zip(shape, extent, strict=True)]
        dtype = self.pick(FLOATS)
        self.inputs = {
            "y_pred": self.tensor(extent, torch.arange(-40, 40) / 8, dtype),
            "target": self.tensor(other, torch.arange(-40, 40) / 8, self.pick([dtype, dtype, *FLOATS, torch.int64])),
        }
        for name in names(self.family):
            values = PARAMETERS.get(name, SCALES)
            kind = self.pick(["number", "number", "0-d", "tensor"])
            self.inputs[name] = (
                self.pick(values)
                if kind == "number"
                else self.tensor(self.extent() if kind == "tensor" else [], values, self.pick(FLOATS))
            )
        if self.pick([False, True]):
            dtype = self.pick([torch.bool, torch.uint8, torch.float32, torch.int64, torch.float16])
            self.inputs["mask"] = self.tensor(self.leading(), self.pick([[0, 1, 2], [0, 1], [0]]), dtype)
        if self.pick([False, True]):
            values = self.pick([[0.5, 1, 3], [0, 0.25, 2], [-1, 0, 2]])
            self.inputs["weights"] = self.tensor(self.leading(), values, self.pick([*FLOATS, torch.int32]))
        self.spoil_dropped_targets()
        self.variables = [
            name
            for name, x in self.inputs.items()
            if isinstance(x, torch.Tensor) and x.is_floating_point() and name != "mask"
            if self.pick([name == "y_pred"] * 2 + [name != "y_pred"])
        ]
        self.options = self.draw_options()
        self.small_tiles = self.pick([True, False])
        self.upstreams = [self.pick([1.0, 0.125, -3.0, 0.0]) for _ in range(self.pick([1, 1, 2]))]

    def __repr__(self):
        return repr({name: x for name, x in vars(self).items() if name not in ("draw", "generator")})

    def pick(self, options):
        return self.draw(st.sampled_from(options))

    def extent(self, rarely=False):
        return [self.pick([n, n, n, n, 1] if rarely else [n, 1]) for n in self.shape]

    def leading(self):
        return self.extent()[: self.pick([len(self.shape), *range(len(self.shape) + 1)])]

    def tensor(self, shape, values, dtype):
        index = torch.randint(len(values), shape, generator=self.generator)
        return LAYOUTS[self.pick(list(LAYOUTS))](torch.as_tensor(values)[index].to(dtype))

    def expanded(self, x):
        return x.reshape(x.shape + (1,) * (len(self.shape) - x.dim())).expand(self.shape)

    def spoil_dropped_targets(self):
        target = self.inputs["target"]
        if list(target.shape) == self.shape and target.is_floating_point() and self.pick([False, True]):
            for name in {"mask", "weights"} & set(self.inputs):
                target = target.masked_fill(self.expanded(self.inputs[name]) == 0, math.nan if name == "mask" else INF)
            self.inputs["target"] = target

    def draw_options(self):
        if self.family in EXACT and self.pick([False, True, False]):
            worst = {"alpha": [0.3, 1.0, 0.01], "tail": ["ceil", "exact"], "reduction": ["mean", "sum"]}
            choices = self.pick([worst, {"trim": [0.3, 0.0, 0.9]}]) | {"over": ["sample", "element", "within_sample"]}
            return {name: self.pick(x) for name, x in choices.items()}
        options = {"reduction": self.pick(["mean", "sum", "none"])}
        if options["reduction"] == "mean":
            options["normalize"] = self.pick(["weights", "valid", "numel", 3.0, 0, torch.tensor(5), torch.tensor(0.0)])
        if options["reduction"] != "none" and self.shape and self.pick([False, True]):
            options["dim"] = tuple(self.draw(st.sets(st.integers(-len(self.shape), -1), min_size=1)))
        return options

    def run(self, inputs, backend, upstream):
        """The value and the gradients of the variables."""
        leaves = {name: x.detach().requires_grad_() if name in self.variables else x for name, x in inputs.items()}
        device = inputs["y_pred"].device
        options = {name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in self.options.items()}
        if "over" in options:
            base = FAMILIES[self.family].module(**{name: leaves[name] for name in names(self.family)})
            data = {name: x for name, x in leaves.items() if name not in names(self.family)}
            ranked = fusedloss.TrimmedLoss if "trim" in options else fusedloss.CVaRLoss
            value = ranked(base_loss=base, **options, backend=backend)(**data)
        else:
            value = FAMILIES[self.family].function(**leaves, **options, backend=backend)
        pattern = (torch.arange(value.numel(), device=device) % 3 + 1).view(value.shape) if upstream < 0 else 1
        vector = (value.new_full((), upstream) * pattern).to(value.dtype).expand_as(value)
        wanted = [leaves[name] for name in self.variables]
        return value.detach(), torch.autograd.grad(value, wanted, vector) if wanted else ()


def assert_near(found, expected, size, tolerance, label):
    found, expected = found.cpu(), expected.to(found.dtype).double()
    allowed = max(TOLERANCES[found.dtype], tolerance) * (size + torch.finfo(found.dtype).tiny) + 1e-30
    assert found.shape == expected.shape, label
    assert ((found == expected) | ((found - expected).abs() <= allowed)).all(), (label, found, expected)


def check(call):
    tensors = {name: x for name, x in call.inputs.items() if isinstance(x, torch.Tensor)}
    # With nothing broadcast, the reference shows each term of every sum, and so the size that its error is judged by.
    wide = call.inputs | {name: call.expanded(x).double() for name, x in tensors.items()}
    y_pred, target = tensors["y_pred"], tensors["target"]
    arithmetic = torch.float64 if torch.float64 in (y_pred.dtype, target.dtype) else torch.float32
    tolerance = 1e-4 if y_pred.element_size() == target.element_size() == 2 else TOLERANCES[arithmetic]
    cancels = "weights" in tensors and bool((tensors["weights"] < 0).any())
    for upstream in call.upstreams:
        expected, terms = call.run(wide, "torch", upstream)
        size = expected.abs()
        if cancels and call.options.get("reduction") != "none":
            whole = {name: x for name, x in wide.items() if name != "weights"} | {"weights": wide["weights"].abs()}
            size = size + FAMILIES[call.family].function(**whole, reduction="sum", backend="torch")
        for backend, device in (("torch", "cpu"), ("auto", "cpu"), ("triton", DEVICE)):
            inputs = call.inputs | {name: x.to(device) for name, x in tensors.items()}
            value, gradients = call.run(inputs, backend, upstream)
            assert_near(value, expected, size, tolerance, (backend, "value"))
            for name, gradient, term in zip(call.variables, gradients, terms, strict=True):
                x = tensors[name]
                extent = x.shape + (1,) * (term.dim() - x.dim())
                magnitude = term.abs()
                if name == "weights" and call.options.get("normalize") == "weights" and term.numel():
                    # Each is a difference from the mean, over a denominator of at least 1/4.
                    magnitude = magnitude + 12 * abs(upstream) * size.max()
                assert gradient.dtype == x.dtype
                sums = (t.sum_to_size(extent).reshape(x.shape) for t in (term, magnitude))
                assert_near(gradient, *sums, tolerance, (backend, name))


def test_random_calls(request):
    @hypothesis.seed(request.config.getoption("draw_seed"))
    @hypothesis.settings(
        max_examples=request.config.getoption("draws"),
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(st.composite(lambda draw: Call(draw))())
    def run(call):
        with interpreter.small_tiles() if call.small_tiles else contextlib.nullcontext():
            check(call)

    run()
