"""Muon (Jordan et al., 2024): momentum, with each matrix's update made nearly orthogonal.

PyTorch has one too, but it works in bfloat16 even on the many CPUs that only emulate that.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM, _ITERATIONS = 0.9, 5
_POLYNOMIAL = 3.4445, -4.7750, 2.0315  # It moves each singular value towards 1.


class Muon(torch.optim.Optimizer):
    def __init__(self, matrices: Iterable[Tensor], decay: float, precision: torch.dtype) -> None:
        super().__init__(matrices, {"lr": 0.0})
        self._decay, self._precision = decay, precision

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for matrix in group["params"]:
            state = self.state[matrix]
            if not state:
                state["momentum"] = torch.zeros_like(matrix)
            momentum = state["momentum"].lerp_(matrix.grad, 1 - _MOMENTUM)
            update = self._orthogonal(matrix.grad.lerp(momentum, _MOMENTUM))
            matrix.mul_(1 - group["lr"] * self._decay)
            # So scaled, a step is about as long as one of Adam's.
            matrix.add_(update, alpha=-0.2 * group["lr"] * max(matrix.shape) ** 0.5)

    def _orthogonal(self, update: Tensor) -> Tensor:
        is_tall, (linear, cubic, quintic) = update.shape[0] > update.shape[1], _POLYNOMIAL
        update = (update / (update.norm() + 1e-12)).to(self._precision)
        wide = update.T if is_tall else update
        for _ in range(_ITERATIONS):
            gram = wide @ wide.T
            factor = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
            wide = torch.addmm(wide, factor, wide, beta=linear)
        return wide.T if is_tall else wide
