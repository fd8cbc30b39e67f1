"""What `testing.deviations` needs for a `LinearLoss`, whose first argument is not the prediction.

Near a kink the last bit of a prediction decides its gradient. So the reference starts from the very prediction that
the head saw, which torch's own product made, and checks all that follows from it.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ..core import probes, watch
from ..core.types import Normalize
from ..features import calls
from ..features.head import chunks, layer
from . import linear


class HeadAsLoss(nn.Module):
    """A head and its `hidden`, with the call of a loss. Only the reference, under forward AD, reads `y_pred`."""

    def __init__(self, head: linear.LinearLoss, hidden: Tensor, target: Tensor) -> None:
        super().__init__()
        self.loss = head.loss
        given = layer.checked(hidden, head.weight, head.bias, target)
        bias = None if given.bias is None else given.bias.detach().requires_grad_(given.bias.requires_grad)
        weight = given.weight.detach().requires_grad_(given.weight.requires_grad)
        self.layer = layer.Layer(hidden.detach().clone().requires_grad_(), weight, bias, given.dtype)

    def forward(
        self,
        y_pred: Tensor | None,
        target: Tensor,
        mask: Tensor | None = None,
        weights: Tensor | None = None,
        *,
        normalize: Normalize | None = None,
    ) -> Tensor:
        if y_pred is None or not probes.is_transformed():
            return linear.call(*self.layer[:3], target, self.loss, mask, weights, normalize)
        family, inputs = linear.posed(self.loss, y_pred, target, mask, weights, normalize)
        return calls.loss(family, inputs, self.loss.reduction, None, None, "torch")

    @torch.enable_grad()
    def run(self, upstream: Tensor | float, *args: object, **kwargs: object) -> tuple[Tensor, dict[str, Tensor]]:
        """The prediction that the head sees in this call, and the layer's gradients."""
        with watch.explain() as shown:
            value = self(None, *args, **kwargs)
        named = zip(("hidden", "weight", "bias"), self.layer.tensors(), strict=False)
        variables = {name: x for name, x in named if x.requires_grad}
        gradients = torch.autograd.grad(value, list(variables.values()), torch.as_tensor(upstream).to(value))
        y_pred, (hidden, weight, bias, dtype) = self.layer.predict().detach(), self.layer
        for columns in chunks.columns(self.layer) if shown[-1].loss.startswith("linear_") else ():
            for rows in chunks.rows(self.layer):
                part = hidden[rows].contiguous(), weight[columns], None if bias is None else bias[columns]
                y_pred[(*rows, columns)] = layer.Layer(*part, dtype).predict().detach()
        return y_pred, dict(zip(variables, gradients, strict=True))

    def carried_back(self, gradient: Tensor, size: Tensor) -> Iterator[tuple[str, Tensor, Tensor]]:
        """The layer's gradients in float64, from the prediction's. Each comes with the sum of its terms' sizes."""
        hidden, weight = (x.detach().to(self.layer.dtype).double() for x in self.layer.tensors()[:2])
        yield "hidden", gradient @ weight, size @ weight.abs()
        gradient, size, hidden = (x.unsqueeze(0).flatten(0, -2) for x in (gradient, size, hidden))
        yield "weight", gradient.T @ hidden, size.T @ hidden.abs()
        yield "bias", gradient.sum(0), size.sum(0)
