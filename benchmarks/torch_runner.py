"""A workload under torch.compile, with bfloat16 autocast, SDPA, channels_last and a fused optimizer."""

from types import SimpleNamespace

import jax
import numpy as np
import torch
import torch.nn.functional as F

from benchmarks import device_time
from benchmarks.runners import Outcome
from benchmarks.timing import timed
from benchmarks.torch_models import FORWARD
from benchmarks.workloads import ADAMW, SGD_MOMENTUM, Batch, State, Workload


class TorchRunner:
    """Construction compiles, by taking the first step, and keeps that step's outcome."""

    def __init__(self, workload: Workload, state: State, batch: Batch) -> None:
        self._on_gpu = jax.default_backend() == "gpu"
        self._workload = workload
        torch.backends.cudnn.benchmark = True
        torch.compiler.reset()

        self._weights = jax.tree.map_with_path(
            lambda path, weight: self._tensor(weight, self._axes(path, weight)).requires_grad_(
                workload.train
            ),
            state.params,
        )
        stats = jax.tree.map(self._tensor, state.batch_stats)
        layout = getattr(workload.model, "layout", "NHWC")
        inputs = self._tensor(
            batch[0], [layout.index(axis) for axis in "NCHW"] if batch[0].ndim == 4 else None
        )
        labels = self._tensor(batch[1]).long()
        forward = FORWARD[type(workload.model)]
        # Dynamo cannot trace Flax's attribute lookup.
        config = SimpleNamespace(**{name: getattr(workload.model, name) for name in vars(workload.model)})

        def loss_or_logits(
            weights: dict, stats: dict, inputs: torch.Tensor, labels: torch.Tensor
        ) -> torch.Tensor:
            with torch.autocast(inputs.device.type, torch.bfloat16):
                logits = forward(config, weights, stats, inputs)  # type: ignore[operator]
                return F.cross_entropy(logits.flatten(0, -2), labels.flatten()) if workload.train else logits

        self._compiled = torch.compile(loss_or_logits, fullgraph=True, dynamic=False)
        self._arguments = (self._weights, stats, inputs, labels)
        self._optimizer = self._make_optimizer() if workload.train else None

        _, self.compile_seconds = timed(lambda: self().block_until_ready())
        self._first_outcome = self._outcome()
        self.temporary_bytes = self._peak_bytes() if self._on_gpu else None

    def __call__(self) -> "TorchRunner":
        if self._optimizer is None:
            self._result = self._compiled(*self._arguments)
        else:
            self._optimizer.zero_grad()
            self._result = self._compiled(*self._arguments)
            self._result.backward()
            self._optimizer.step()
        return self

    def block_until_ready(self) -> None:
        """Called by `jax.block_until_ready`, so one timer serves both frameworks."""
        if self._on_gpu:
            torch.cuda.synchronize()

    def first_outcome(self) -> Outcome:
        return self._first_outcome

    def kernel_times(self) -> list[device_time.Kernel]:
        # JAX's profiler records every CUDA kernel of the process, but on a CPU only XLA's.
        return device_time.gpu_kernels(self) if self._on_gpu else []

    def _tensor(self, array: jax.Array, axes: list[int] | None = None) -> torch.Tensor:
        host = np.asarray(array)
        tensor = torch.tensor(host if axes is None else host.transpose(axes))
        tensor = tensor.to("cuda" if self._on_gpu else "cpu")
        memory_format = torch.channels_last if tensor.ndim == 4 else torch.contiguous_format
        return tensor.clone(memory_format=memory_format)

    def _axes(self, path: tuple, weight: jax.Array) -> list[int]:
        """The permutation from Flax's order to PyTorch's, which has a kernel's outputs first."""
        if weight.ndim == 4:
            return [getattr(self._workload.model, "kernel_layout", "HWIO").index(axis) for axis in "OIHW"]
        return [1, 0] if path[-1].key == "kernel" else list(range(weight.ndim))

    def _make_optimizer(self) -> torch.optim.Optimizer:
        weights, rate = jax.tree.leaves(self._weights), self._workload.learning_rate
        if self._workload.uses_sgd:
            return torch.optim.SGD(weights, rate, SGD_MOMENTUM, fused=True)
        betas = ADAMW["b1"], ADAMW["b2"]
        return torch.optim.AdamW(weights, rate, betas, weight_decay=ADAMW["weight_decay"], fused=True)

    def _outcome(self) -> Outcome:
        result = self._result.detach().float().cpu().numpy()
        if not self._workload.train:
            return Outcome(None, result)
        gradients = jax.tree.map_with_path(
            lambda path, weight: (
                weight.grad.cpu().numpy().transpose(np.argsort(self._axes(path, weight))).copy()
            ),
            self._weights,
        )
        return Outcome(float(result), gradients)

    def _peak_bytes(self) -> int:
        if self._optimizer is not None:
            self._optimizer.zero_grad()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        resident = torch.cuda.memory_allocated()
        self().block_until_ready()
        return torch.cuda.max_memory_allocated() - resident
