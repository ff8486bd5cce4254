"""Muon (Jordan et al., 2024) for hidden convolutions, and Adam for all other parameters.

Muon orthogonalizes each layer's update, and converges in fewer steps than Adam. `torch.optim.Muon`
accepts only matrices, and computes in bfloat16, which most laptop processors emulate slowly.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

_MUON_LEARNING_RATE = 0.015
_ADAM_LEARNING_RATE = 0.004
_MOMENTUM = 0.9
_WEIGHT_DECAY = 0.02
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_ITERATIONS = 4
_NORM_EPSILON = 1e-7


class Muon(torch.optim.Optimizer):
    """Nesterov momentum with orthogonalized updates and decoupled weight decay."""

    def __init__(self, parameters: Iterable[nn.Parameter], lr: float) -> None:
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Update each parameter that has a gradient. `closure` is ignored."""
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                momentum.lerp_(weight.grad, 1 - _MOMENTUM)
                update = _orthogonalize_matrix(weight.grad.lerp(momentum, _MOMENTUM).flatten(1))
                weight.mul_(1 - group["lr"] * _WEIGHT_DECAY)
                weight.sub_(update.view(weight.shape), alpha=group["lr"])


def _orthogonalize_matrix(matrix: torch.Tensor) -> torch.Tensor:
    """Approximate the nearest semi-orthogonal matrix by Newton-Schulz iteration."""
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / (matrix.norm() + _NORM_EPSILON)
    for _ in range(_NEWTON_SCHULZ_ITERATIONS):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=linear)
    return matrix


def build_optimizers(
    network: nn.Module, learning_rate_factor: float = 1
) -> list[torch.optim.Optimizer]:
    """Return Muon and Adam for `network`, at `learning_rate_factor` times their default rates."""
    hidden_kernels: list[nn.Parameter] = []
    other_parameters: list[nn.Parameter] = []
    for name, parameter in network.named_parameters():
        if parameter.ndim >= 4 and not name.startswith("head"):
            hidden_kernels.append(parameter)
        else:
            other_parameters.append(parameter)
    return [
        Muon(hidden_kernels, _MUON_LEARNING_RATE * learning_rate_factor),
        torch.optim.Adam(other_parameters, _ADAM_LEARNING_RATE * learning_rate_factor, fused=True),
    ]
