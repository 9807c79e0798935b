"""Muon, which is also the example of an optimiser that is written in operators."""

import math
from typing import Any, ClassVar

from plait import ops
from plait.core import options
from plait.optim.base import FRACTION, NOT_NEGATIVE, Groups, Optimizer
from plait.optim.moments import Memory

# Five steps with these factors bring all but the least singular values to between 0.7 and 1.2.
_STEPS, _FACTORS = 5, (3.4445, -4.775, 2.0315)
# Adam's updates have about this root mean square, so one learning rate suits both rules.
_ADAMS_SIZE = 0.2
_BETAS, _EPS = (0.9, 0.999), 1e-8


class Muon(Optimizer):
    """Momentum, made nearly orthogonal for each matrix or filter (Jordan and others, 2024).

    Biases, norms and the parameters of a group with `orthogonal=False` follow AdamW.
    """

    CHECKS: ClassVar = {
        **Optimizer.CHECKS,
        "momentum": FRACTION,
        "weight_decay": NOT_NEGATIVE,
        "orthogonal": options.flag,
    }

    def __init__(
        self,
        lr: float = 1e-3,
        *,
        momentum: float = 0.95,
        weight_decay: float = 0.0,
        l1: float = 0.0,
        l2: float = 0.0,
        groups: Groups = None,
    ) -> None:
        self.momentum, self.weight_decay, self.orthogonal = momentum, weight_decay, True
        super().__init__(lr, l1, l2, groups)

    def update(self, w: Any, g: Any, lr: Any, memory: Memory) -> Any:
        if self.orthogonal and w.ndim > 1 and 1 < len(w) < w.size:
            memory[0] = self.momentum * memory[0] + g
            matrix = (g + self.momentum * memory[0]).reshape(len(w), -1)
            move = _orthogonal(matrix).reshape(w.shape) * (_ADAMS_SIZE * max(matrix.shape) ** 0.5)
        else:
            memory[0] = _BETAS[0] * memory[0] + (1 - _BETAS[0]) * g
            memory[1] = _BETAS[1] * memory[1] + (1 - _BETAS[1]) * g * g
            mean, square = (
                memory[n] / (1 - ops.exp(memory.step * math.log(beta)))
                for n, beta in enumerate(_BETAS)
            )
            move = mean / (ops.sqrt(square) + _EPS)
        return w - lr * (move + self.weight_decay * w)


def _orthogonal(x: Any) -> Any:
    """Newton and Schulz's iteration, on the side that makes its products small."""
    if x.shape[0] > x.shape[1]:
        return _orthogonal(x.T).T
    a, b, c = _FACTORS
    x = x / ops.maximum(ops.vector_norm(x), 1e-7)
    for _ in range(_STEPS):
        square = x @ x.T
        x = a * x + (b * square + c * (square @ square)) @ x
    return x
