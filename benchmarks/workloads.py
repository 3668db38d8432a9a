"""Each workload is a model, a batch shape and a step, at three sizes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from benchmarks.models import Decoder, ResNet, ViT

Tree = Any
Batch = tuple[Any, Any]

SIZES = ("full", "cpu", "tiny")
ADAMW = {"b1": 0.9, "b2": 0.999, "weight_decay": 1e-4}
SGD_MOMENTUM = 0.9


class State(NamedTuple):
    params: Tree
    batch_stats: Tree
    optimizer: Tree


def cross_entropy(logits: Array, labels: Array) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), labels).mean()


@dataclass(frozen=True)
class Workload:
    """`train_step` and `predict` are the functions to compile. Both take a `State` and a batch."""

    model: nn.Module
    input_shape: tuple[int, ...]
    train: bool = True
    loss: Callable[[Array, Array], Array] = cross_entropy
    learning_rate: optax.ScalarOrSchedule = 1e-4

    def train_step(self, state: State, batch: Batch) -> tuple[State, Array]:
        inputs, labels = batch

        def loss_fn(params: Tree) -> tuple[Array, Tree]:
            variables = {"params": params, "batch_stats": state.batch_stats}
            logits, updated = self.model.apply(variables, inputs, mutable="batch_stats")
            return self.loss(logits, labels), updated["batch_stats"]

        (loss, batch_stats), grads = jax.value_and_grad(loss_fn, has_aux=True)(state.params)
        updates, optimizer = self.optimizer.update(grads, state.optimizer, state.params)
        return State(optax.apply_updates(state.params, updates), batch_stats, optimizer), loss

    def predict(self, state: State, batch: Batch) -> Tree:
        return self.model.apply({"params": state.params, "batch_stats": state.batch_stats}, batch[0])

    @property
    def uses_sgd(self) -> bool:
        return isinstance(self.model, ResNet)

    @property
    def optimizer(self) -> optax.GradientTransformation:
        if self.uses_sgd:
            return optax.sgd(self.learning_rate, SGD_MOMENTUM)
        return optax.adamw(self.learning_rate, **ADAMW)

    def first_gradients(self, state: State) -> Tree:
        """The gradients of the one step that led to `state`, read from the optimizer's momentum.

        So the executable that is checked is the one that is timed.
        """
        momentum = jax.device_get(optax.tree.get(state.optimizer, "trace" if self.uses_sgd else "mu"))
        return jax.tree.map(lambda m: m / (1 if self.uses_sgd else 1 - ADAMW["b1"]), momentum)

    def init(self, seed: int = 0) -> State:
        # This generator compiles much faster than the default, once for each of hundreds of weights.
        key = jax.random.key(seed, impl="unsafe_rbg")
        variables = self.model.init(key, jnp.zeros((1, *self.input_shape[1:]), self.input_dtype))
        params, batch_stats = variables["params"], variables.get("batch_stats", {})
        if self.train:
            return State(params, batch_stats, self.optimizer.init(params))
        # Fresh statistics make batch norm the identity, which would hide a variant that drops them.
        return State(params, jax.tree.map(lambda s: s + 0.1 * jnp.cos(jnp.arange(s.size)), batch_stats), ())

    @property
    def input_dtype(self) -> type:
        return np.int32 if isinstance(self.model, Decoder) else np.float32

    def batch(self, seed: int = 0) -> Batch:
        rng = np.random.default_rng(seed)
        if isinstance(self.model, Decoder):
            tokens, labels = rng.integers(self.model.vocabulary, size=(2, *self.input_shape), dtype=np.int32)
            return tokens, labels
        labels = rng.integers(self.model.classes, size=self.input_shape[0], dtype=np.int32)
        return rng.standard_normal(self.input_shape, np.float32), labels


def _resnet(layout: str, *, train: bool) -> dict[str, Workload]:
    def sized(batch: int, pixels: int, **fields: Any) -> Workload:
        sizes = {"N": batch, "H": pixels, "W": pixels, "C": 3}
        kernel_layout = "OIHW" if layout == "NCHW" else "HWIO"
        model = ResNet(train=train, layout=layout, kernel_layout=kernel_layout, **fields)
        return Workload(model, tuple(sizes[axis] for axis in layout), train)

    return {
        "full": sized(128, 224),
        "cpu": sized(4, 128, stages=(2, 2, 2, 2)) if train else sized(8, 224),
        "tiny": sized(4, 32, stages=(1, 1), width=16, classes=32),
    }


WORKLOADS: dict[str, dict[str, Workload]] = {
    "gpt2": {
        "full": Workload(Decoder(50257, 768, 12, 12, 3072), (16, 1024)),
        "cpu": Workload(Decoder(8191, 768, 2, 12, 3072), (1, 1024)),
        "tiny": Workload(Decoder(100, 64, 1, 2, 128), (2, 32)),
    },
    "llama": {
        "full": Workload(Decoder(32000, 2048, 8, 16, 5632, llama=True), (2, 4096)),
        "cpu": Workload(Decoder(4096, 512, 2, 4, 1408, llama=True), (1, 2048)),
        "tiny": Workload(Decoder(100, 64, 1, 2, 128, llama=True), (2, 32)),
    },
    "vit": {
        "full": Workload(ViT(), (128, 224, 224, 3)),
        "cpu": Workload(ViT(layers=2), (4, 224, 224, 3)),
        "tiny": Workload(ViT(64, 1, 2, classes=32), (2, 64, 64, 3)),
    },
    "resnet": _resnet("NHWC", train=True),
    "resnet-nchw": _resnet("NCHW", train=True),
    "resnet-infer": _resnet("NHWC", train=False),
    "resnet-nchw-infer": _resnet("NCHW", train=False),
}
