"""Every family's mean, through each way in, and with a mask and weights."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy
import scipy.special
import torch
from torch import Tensor

import fusedloss
from fusedloss.catalog import FAMILIES

from .. import targets, tuned
from ..cases import BOTH, COMPILED, HALVES, LAYOUTS, Case, Scale, cross, powers
from ..contests import Contest, Loss, draw_inputs, family_loss, parameters
from ..targets import Lead
from ..textbook import OPERATORS, RHO
from ..topic import Topic

ROBUST = ("pseudo_huber", "cauchy", "tukey_biweight", "barron")
SPECIAL = ("huber", "pseudo_huber")
DROP_INS = ("nn", "nn_function")
# The family of each case with a dense mask and dense weights.
MASKED = {"masked" if family == "huber" else f"masked_{family}": family for family in FAMILIES if family in RHO}


def _nn(case: Case, device: torch.device) -> Contest:
    y_pred, target, _ = draw_inputs(case, device)
    function, module = OPERATORS[case.loss]
    if case.way == "nn":
        contenders = {"ours": getattr(fusedloss.nn, module)(), "torch": getattr(torch.nn, module)()}
    else:
        contenders = {"ours": getattr(fusedloss.nn.functional, function.__name__), "torch": function}
    return Contest((y_pred, target), contenders, (y_pred,))


def _special(case: Case, device: torch.device) -> Contest:
    arrays = case.way == "numpy"
    r = draw_inputs(case, device)[1].requires_grad_(not arrays)
    ours = partial(getattr(fusedloss.special, case.loss), 1.0)
    if not arrays:
        zeros = r.new_zeros(()).expand_as(r)
        contenders: dict[str, Loss] = {
            "ours": ours,
            "eager/textbook": lambda r: RHO[case.loss](r, 1.0),
            "eager/tuned": lambda r: tuned.LOSSES[case.loss](r, zeros, lambda losses: losses, 1.0),
        }
        return Contest((r,), contenders, (r,))

    def on_arrays(function: Callable[[numpy.ndarray], numpy.ndarray]) -> Loss:
        return lambda r: torch.from_numpy(function(r.numpy()))

    theirs = partial(getattr(scipy.special, case.loss), 1.0)
    return Contest((r,), {"ours": on_arrays(ours), "scipy": on_arrays(theirs)}, ())


def _family(case: Case, device: torch.device) -> Contest:
    if case.way in DROP_INS:
        return _nn(case, device)
    if case.way in ("special", "numpy"):
        return _special(case, device)
    y_pred, target, _ = draw_inputs(case, device)
    contenders = {"ours": family_loss(case, case.loss)}
    if case.loss in RHO:
        contenders |= tuned.forms(case.loss, *parameters(case.loss).values())
    else:
        contenders["reference"] = family_loss(case, case.loss, backend="torch")
    if case.dtype == "float16":
        # A long sum overflows there.
        contenders.pop("eager/tuned", None)
    elif case.loss in OPERATORS:
        contenders["torch"] = contenders["eager/operator"] = OPERATORS[case.loss][0]
    if case.loss in RHO and case.way != "compiled":
        contenders = tuned.in_every_role(contenders)
    return Contest((y_pred, target), contenders, (y_pred,))


def _masked(case: Case, device: torch.device) -> Contest:
    y_pred, target, draw = draw_inputs(case, device)
    family = MASKED[case.loss]
    loss, values = family_loss(case, family), parameters(family).values()
    mask = torch.empty_like(target, dtype=torch.bool).copy_(draw.uniform(*target.shape) > 0.2)
    weights = torch.empty_like(target).copy_(draw.uniform(*target.shape))

    def ours(y_pred: Tensor, target: Tensor, mask: Tensor, weights: Tensor) -> Tensor:
        return loss(y_pred, target, mask=mask, weights=weights)

    def mean(losses: Tensor, mask: Tensor, weights: Tensor) -> Tensor:
        kept = weights * mask
        return (losses * kept).sum() / kept.sum()

    def by_dot(losses: Tensor, mask: Tensor, weights: Tensor) -> Tensor:
        kept = weights * mask
        return losses.dot(kept) / kept.sum()

    rivals = tuned.forms(family, *values, mean=mean)
    if y_pred.dim() == 1 and case.dtype == "float32":
        rivals["eager/tuned, with dot"] = tuned.forms(family, *values, mean=by_dot)["eager/tuned"]
    if case.way != "compiled":
        # On a CPU, Inductor's code reads bytes several times faster than booleans. The view must be made outside it.
        rivals, as_bytes = tuned.in_every_role(rivals), mask.view(torch.uint8)
        textbook = rivals["textbook"]
        rivals["compiled/mask as bytes"] = lambda y_pred, target, _, weights: textbook(
            y_pred, target, as_bytes, weights
        )
    return Contest((y_pred, target, mask, weights), {"ours": ours, **rivals}, (y_pred,))


def _against_the_best(case: Case) -> Case:
    """A drop-in meets what it replaces. Any other case also meets torch's operator, if there is one."""
    if case.way in ("numpy", *DROP_INS):
        return case._replace(rivals=("scipy" if case.way == "numpy" else "torch",))
    if "eager" not in case.rivals or case.loss not in FAMILIES or case.way == "special":
        return case
    if case.loss not in RHO:
        return case.without("eager").against("reference")
    # In float16 torch's operators round 1/n to 0, and the gradient with it.
    return case.against("torch") if case.loss in OPERATORS and case.dtype != "float16" else case


def _drop_in_sizes(scale: Scale) -> tuple[int, ...]:
    return powers(18, 20, 22) if scale.kind == "cpu" else (scale.variants,)


def _default(scale: Scale) -> Iterator[Case]:
    headline, variants = [scale.headline], [scale.variants]
    yield from cross([*ROBUST, "mse", "huber", "masked"], headline, BOTH)
    yield from cross(ROBUST, headline, ("textbook",))
    yield from cross([*FAMILIES, "masked_cauchy"], headline)
    # On the CPU the target is for every family. A GPU's time is too short for so many compiles.
    traced = [*FAMILIES, *MASKED] if scale.kind == "cpu" else ["pseudo_huber", "barron", "masked"]
    yield from cross(traced, headline, COMPILED, way=["compiled"])
    yield from cross([*ROBUST, "huber"], variants, dtype=["bfloat16"])
    yield from cross(["pseudo_huber"], variants, scale.rivals, dtype=["bfloat16"])
    yield from cross(["pseudo_huber"], variants, scale.rivals, upstream=["steady", "varying", "forward"])
    yield from cross(["huber"], [scale.uncached, 10 * scale.uncached], way=["nn"])
    yield from cross(["pseudo_huber", "huber"], scale.curve)
    yield from cross(["pseudo_huber"], variants, scale.rivals, layout=LAYOUTS)
    yield from cross(["pseudo_huber"], variants, scale.rivals, dtype=["float16"], upstream=["steady"])
    yield from cross(["huber"], variants, way=["function", *DROP_INS, "special"])
    if scale.kind != "gpu":
        yield from cross(OPERATORS, _drop_in_sizes(scale), way=["nn"])
        yield from cross(SPECIAL, variants, way=["numpy"], upstream=["forward"])
    yield from cross(["huber", "barron", "masked"], variants, upstream=["forward"])
    yield from cross([*FAMILIES, "masked"], scale.smaller)


def _full(scale: Scale) -> Iterator[Case]:
    headline, variants, both = [scale.headline], [scale.variants], ["one", "forward"]
    losses, sizes = [*FAMILIES, "masked"], [scale.smaller[0], scale.variants]
    yield from cross(losses, scale.smaller, upstream=both)
    yield from cross(losses, headline, BOTH, upstream=both)
    yield from cross(MASKED, headline)
    yield from cross([*FAMILIES, *MASKED], headline, COMPILED, way=["compiled"])
    yield from cross(FAMILIES, headline, BOTH, dtype=HALVES, upstream=["steady", "forward"])
    yield from cross(["masked"], variants, dtype=["bfloat16"])
    yield from cross(losses, variants, layout=LAYOUTS)
    yield from cross(losses, variants, upstream=["steady", "varying"])
    yield from cross(losses, sizes, way=["function"], upstream=both)
    yield from cross(OPERATORS, sizes, way=DROP_INS, upstream=both)
    yield from cross(SPECIAL, sizes, way=["special"], upstream=both)
    if scale.kind != "gpu":
        yield from cross(SPECIAL, sizes, way=["numpy"], upstream=["forward"])
    yield from cross(["pseudo_huber"], [scale.uncached, 10 * scale.uncached])
    yield from cross(["pseudo_huber", "huber"], powers(*range(8, 29)))


def _launched(elements: int) -> Iterator[Case]:
    yield from cross(["masked"], [elements], layout=["dense", *LAYOUTS], dtype=["float32", "bfloat16"])
    yield from cross(["barron"], [elements], dtype=["float32", "bfloat16"])


TOPIC = Topic(
    contests=dict.fromkeys(FAMILIES, _family) | dict.fromkeys(MASKED, _masked),
    cases=lambda scale: map(_against_the_best, _default(scale)),
    full=lambda scale: map(_against_the_best, _full(scale)),
    launched=_launched,
    leads=[
        *(Lead(f"Over eager {loss}", [loss], "eager", cpu=2.5, gpu=7, glibc=5) for loss in ROBUST),
        Lead("Those four over their eager textbook forms", ROBUST, "textbook", cpu=2.5, gpu=7, glibc=5),
        *(Lead(f"Over torch's own {loss}", [loss], "torch", gpu=2, glibc=1.4) for loss in ("mse", "huber")),
        Lead("Over eager huber with dense mask and weights", ["masked"], "eager", cpu=1.5, gpu=2.5, glibc=3),
        Lead(
            "`fusedloss.nn` over torch's own, 2¹⁸ to 2²²", OPERATORS, "torch", 0.9, ways=DROP_INS, sizes=_drop_in_sizes
        ),
        Lead("Over `torch.compile`", FAMILIES, "compiled", gpu=1.5),
        Lead("Over `torch.compile`, with dense mask and weights", ["masked"], "compiled", gpu=1.25),
        Lead("Compiled, over the compiled textbook form", FAMILIES, "compiled", 0.95, 0.95, ways=["compiled"]),
        Lead("The same with dense mask and weights", MASKED, "compiled", 0.95, 0.95, ways=["compiled"]),
        Lead("Share of copy bandwidth, float32", FAMILIES, "copy", gpu=0.9),
        Lead("Share of copy bandwidth, bfloat16", FAMILIES, "copy", gpu=0.9, dtype="bfloat16"),
    ],
    targets=lambda scale: [targets.memory("Peak memory of a family's mean", [*FAMILIES, *MASKED], scale)],
    headline=True,
)
