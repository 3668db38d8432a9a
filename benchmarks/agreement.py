"""How far a variant's first step is from float32's."""

from typing import NamedTuple

import jax
import numpy as np

from benchmarks.runners import Outcome
from benchmarks.workloads import Workload

LOSS_TOLERANCE = 0.01
TOLERANCE = 0.05
# Rounding flips the ReLUs that are near zero, so a ResNet's gradient moves by about the root of the
# rounding error, under Flax and PyTorch too. It flips a router's close choices in the same way.
RELU_GRADIENT_TOLERANCE = 0.35
WORST_ARRAY_TOLERANCE = 0.7


class Errors(NamedTuple):
    """Relative errors of the loss, of all gradients (or logits) in L2 norm, and of the worst array."""

    loss: float
    overall: float
    worst_array: float

    def acceptable(self, workload: Workload) -> bool:
        """False for NaN too."""
        flips = workload.uses_sgd or getattr(workload.model, "experts", 0)
        tolerance = RELU_GRADIENT_TOLERANCE if flips and workload.train else TOLERANCE
        return (
            self.loss <= LOSS_TOLERANCE
            and self.overall <= tolerance
            and self.worst_array <= WORST_ARRAY_TOLERANCE
        )


def errors(outcome: Outcome, reference: Outcome) -> Errors:
    norms = np.array([np.linalg.norm(array) for array in jax.tree.leaves(reference.values)])
    distances = jax.tree.map(lambda a, b: np.linalg.norm(a - b), outcome.values, reference.values)
    distances = np.array(jax.tree.leaves(distances))
    loss = 0.0 if outcome.loss is None or reference.loss is None else abs(outcome.loss / reference.loss - 1)
    total = np.linalg.norm(norms)
    real = ~(norms < 1e-6 * total)  # The gradient of a key's bias is zero but for rounding.
    return Errors(
        loss, float(np.linalg.norm(distances) / total), float(np.max(distances[real] / norms[real]))
    )
