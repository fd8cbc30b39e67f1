"""The built-in families: each one's two formulas, and the names and valid values of its parameters."""

import math

import torch

from . import formulas
from .family import Family, Operator, Parameter


def _positive(name: str) -> Parameter:
    return Parameter(name, "positive and finite", lambda info: (info.tiny, info.max))


def _level(name: str) -> Parameter:
    return Parameter(name, "from 0 to 1", lambda info: (0.0, 1.0))


_THRESHOLD = Parameter("delta", "positive (inf is allowed)", lambda info: (info.tiny * info.eps, math.inf))
_BETA = Parameter("beta", "finite and at least 0", lambda info: (0.0, info.max))
_ALPHA = Parameter("alpha", "finite or -inf", lambda info: (-math.inf, info.max))
_OFFSET = Parameter("offset", "a number", lambda info: (-math.inf, math.inf))
_VAR = Parameter("var", "at least 0", lambda info: (0.0, math.inf))
_FLOOR = Parameter("eps", "a number", lambda info: (-math.inf, math.inf))

_aten = torch.ops.aten
_TORCH_MSE = Operator(torch._C._nn.mse_loss, _aten.mse_loss_backward.grad_input)
_TORCH_HUBER = Operator(torch._C._nn.huber_loss, _aten.huber_loss_backward.out)
_TORCH_SMOOTH_L1 = Operator(torch._C._nn.smooth_l1_loss, _aten.smooth_l1_loss_backward.grad_input)

MSE = Family(formulas.mse, lambda kernels: kernels.mse, (), _TORCH_MSE)
L1 = Family(formulas.l1, lambda kernels: kernels.l1)
HUBER = Family(formulas.huber, lambda kernels: kernels.huber, (_THRESHOLD,), _TORCH_HUBER)
SMOOTH_L1 = Family(formulas.smooth_l1, lambda kernels: kernels.smooth_l1, (_BETA,), _TORCH_SMOOTH_L1)
PSEUDO_HUBER = Family(formulas.pseudo_huber, lambda kernels: kernels.pseudo_huber, (_positive("delta"),))
CAUCHY = Family(formulas.cauchy, lambda kernels: kernels.cauchy, (_positive("c"),))
TUKEY_BIWEIGHT = Family(formulas.tukey_biweight, lambda kernels: kernels.tukey_biweight, (_positive("c"),))
BARRON = Family(formulas.barron, lambda kernels: kernels.barron, (_ALPHA, _positive("scale")))
LOG_COSH = Family(formulas.log_cosh, lambda kernels: kernels.log_cosh, (_positive("scale"),))
CHARBONNIER = Family(formulas.charbonnier, lambda kernels: kernels.charbonnier, (_positive("eps"),))
QUANTILE = Family(formulas.quantile, lambda kernels: kernels.quantile, (_level("quantile"),))
EXPECTILE = Family(formulas.expectile, lambda kernels: kernels.expectile, (_level("expectile"),))
QUANTILE_HUBER = Family(
    formulas.quantile_huber, lambda kernels: kernels.quantile_huber, (_level("quantile"), _THRESHOLD)
)

# These serve other features and have no public function of their own.
BARRON_LIKELIHOOD = Family(
    formulas.barron_likelihood, lambda kernels: kernels.barron_likelihood, (*BARRON.parameters, _OFFSET)
)
GAUSSIAN_NLL = Family(formulas.gaussian_nll, lambda kernels: kernels.gaussian_nll, (_VAR, _FLOOR, _OFFSET))
IDENTITY = Family(formulas.identity, lambda kernels: kernels.identity)
ONE = Family(formulas.one, lambda kernels: kernels.one)
