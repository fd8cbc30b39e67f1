"""Formulas as users write them, and their values and gradients from `CustomLoss` and from autograd."""

import math

import torch

from fusedloss import CustomLoss


def berhu(r, c):
    return torch.where(r.abs() <= c, r.abs(), (r * r + c * c) / (2 * c))


def wing(r, w=10.0, eps=2.0):
    offset = w - w * math.log(1 + w / eps)
    return torch.where(r.abs() < w, w * torch.log1p(r.abs() / eps), r.abs() - offset)


def student(r, log_scale, nu):
    return log_scale + (nu + 1) / 2 * torch.log1p((r * torch.exp(-log_scale)) ** 2 / nu)


def pole(r, c):
    """Neither it nor any of its derivatives is finite at 0."""
    return c * c * r.abs().log() + c / r


def _results(function, r, parameters):
    leaves = [x.detach().clone().requires_grad_() for x in (r, *parameters.values())]
    value = function(leaves[0], dict(zip(parameters, leaves[1:], strict=True)))
    if not value.requires_grad:
        return [value, *map(torch.zeros_like, leaves)]
    return [value.detach(), *torch.autograd.grad(value, leaves, torch.ones_like(value), materialize_grads=True)]


def by_autograd(rho, r, **parameters):
    """ρ, ψ and each ∂ρ/∂parameter, for parameters that are tensors."""
    return _results(lambda r, named: rho(r.clone(), **{name: x.clone() for name, x in named.items()}), r, parameters)


def by_custom_loss(rho, r, backend, **parameters):
    loss = CustomLoss(rho, "none", backend=backend, **dict.fromkeys(parameters, 1.0))
    return _results(lambda r, named: loss(torch.zeros_like(r), r, **named), r, parameters)
