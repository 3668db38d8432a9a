"""Each workload is a model, a batch shape and a step, at three sizes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

from benchmarks.convnets import ConvNeXt, MobileNetV2, UNet
from benchmarks.models import Decoder, ResNet, ViT
from benchmarks.recurrent import Recurrent
from benchmarks.scanned import Model
from benchmarks.transformers import PADDING, Encoder, GroupedDecoder, SortedExperts, grouped_attention

Tree = Any
Batch = tuple[Any, Any]

SIZES = ("full", "cpu", "tiny")
ADAMW = {"b1": 0.9, "b2": 0.999, "weight_decay": 1e-4}
SGD_MOMENTUM = 0.9


class State(NamedTuple):
    params: Tree
    batch_stats: Tree
    optimizer: Tree
    cache: Tree = ()


def cross_entropy(logits: Array, labels: Array) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), labels).mean()


@dataclass(frozen=True)
class Workload:
    """`train_step` and `predict` are the functions to compile. Both take a `State` and a batch."""

    model: Any  # A linen module, or `Scanned`.
    input_shape: tuple[int, ...]
    train: bool = True
    loss: Callable[[Array, Array], Array] = cross_entropy
    learning_rate: optax.ScalarOrSchedule = 1e-4

    def train_step(self, state: State, batch: Batch) -> tuple[State, Array]:
        inputs, labels = batch

        def loss_fn(params: Tree) -> tuple[Array, Tree]:
            logits, batch_stats = self.forward(state._replace(params=params), inputs)
            return self.loss(logits, labels), batch_stats

        (loss, batch_stats), grads = jax.value_and_grad(loss_fn, has_aux=True)(state.params)
        updates, optimizer = self.optimizer.update(grads, state.optimizer, state.params)
        return State(optax.apply_updates(state.params, updates), batch_stats, optimizer), loss

    def forward(self, state: State, inputs: Array) -> tuple[Array, Tree]:
        variables = {"params": state.params, "batch_stats": state.batch_stats}
        logits, updated = self.model.apply(variables, inputs, mutable="batch_stats")
        return logits, updated["batch_stats"]

    def compiled_by(self, jit: Callable[..., Any]) -> Any:
        """The function that is timed."""
        return jit(self.train_step, donate_argnums=0) if self.train else jit(self.predict)

    def arguments(self, state: State, batch: Batch) -> tuple[Tree, ...]:
        return state, batch

    def advance(self, state: State, returned: Tree) -> tuple[State, Array]:
        """The next state, and the loss or the logits, given what that function returned."""
        return returned if self.train else (state, returned)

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
        return np.int32 if hasattr(self.model, "vocabulary") else np.float32

    def batch(self, seed: int = 0) -> Batch:
        rng = np.random.default_rng(seed)
        if self.input_dtype is np.int32:
            tokens, labels = rng.integers(self.model.vocabulary, size=(2, *self.input_shape), dtype=np.int32)
            return tokens, labels
        labels = rng.integers(self.model.classes, size=self.input_shape[0], dtype=np.int32)
        return rng.standard_normal(self.input_shape, np.float32), labels


class Padded(Workload):
    """Examples fill from half to all of their length, and each step has its own dropout."""

    def forward(self, state: State, inputs: Array) -> tuple[Array, Tree]:
        key = jax.random.fold_in(jax.random.key(0), optax.tree.get(state.optimizer, "count"))
        return self.model.apply({"params": state.params}, inputs, rngs={"dropout": key}), {}

    def batch(self, seed: int = 0) -> Batch:
        (tokens, labels), (count, length) = super().batch(seed), self.input_shape
        real = np.arange(length) < np.linspace(length / 2, length, count)[:, None]
        return np.where(real, np.maximum(tokens, 1), PADDING), labels


@dataclass(frozen=True)
class Denoising(Workload):
    loss: Callable[[Array, Array], Array] = lambda guess, noise: jnp.mean((guess - noise) ** 2)

    def batch(self, seed: int = 0) -> Batch:
        images, noise = np.random.default_rng(seed).standard_normal((2, *self.input_shape), np.float32)
        return images + noise, noise


@dataclass(frozen=True)
class Scanned:
    """The settings of an NNX model."""

    vocabulary: int
    width: int
    layers: int
    heads: int
    key_heads: int
    hidden: int
    dtype: Any = jnp.float32
    attention: Callable[..., Array] = grouped_attention

    clone = replace

    def init(self, key: Array, _: Array) -> Tree:
        return {"params": nnx.state(Model(self, key))}

    def apply(self, variables: Tree, tokens: Array, mutable: str) -> tuple[Array, Tree]:
        graph = nnx.graphdef(nnx.eval_shape(lambda: Model(self, jax.random.key(0))))
        return nnx.merge(graph, variables["params"])(tokens), {mutable: {}}


@dataclass(frozen=True)
class Serving(Workload):
    """Prefill, or with inputs of one token decoding at the end of the cache, which is donated."""

    train: bool = False

    def compiled_by(self, jit: Callable[..., Any]) -> Any:
        def serve(cache: Tree, params: Tree, batch: Batch) -> tuple[Array, Tree]:
            return self.model.apply({"params": params, "cache": cache}, *batch, mutable="cache")

        return jit(serve, donate_argnums=0)

    def arguments(self, state: State, batch: Batch) -> tuple[Tree, ...]:
        return state.cache, state.params, batch

    def advance(self, state: State, returned: Tree) -> tuple[State, Array]:
        return state._replace(cache=returned[1]["cache"]), returned[0]

    def init(self, seed: int = 0) -> State:
        key = jax.random.key(seed, impl="unsafe_rbg")
        variables = self.model.init(key, jnp.zeros(self.input_shape, jnp.int32))
        cache = jax.tree.map(lambda x: jax.random.normal(key, x.shape), variables["cache"])
        return State(variables["params"], {}, (), cache)

    def batch(self, seed: int = 0) -> Batch:
        position = self.model.cache_length - 2 if self.input_shape[1] == 1 else 0
        return super().batch(seed)[0], np.int32(position)


def _encoder(attention_dropout: float) -> dict[str, Workload]:
    def sized(shape: tuple[int, int], *sizes: Any) -> Workload:
        return Padded(Encoder(*sizes).clone(attention_dropout=attention_dropout), shape)

    return {
        "full": sized((32, 512), 30522, 768, 12, 12),
        "cpu": sized((2, 512), 8191, 768, 2, 12),
        "tiny": sized((2, 32), 100, 64, 1, 2),
    }


_GROUPED = {
    "full": (32000, 2048, 8, 16, 4, 5632),
    "cpu": (4096, 512, 2, 8, 2, 1408),
    "tiny": (100, 64, 2, 4, 2, 128),
}


def _serving(**shapes: tuple[int, int, int]) -> dict[str, Workload]:
    return {
        size: Serving(GroupedDecoder(*_GROUPED[size], cache_length=cache_length), (batch, tokens))
        for size, (batch, tokens, cache_length) in shapes.items()
    }


def _experts(**fields: Any) -> dict[str, Workload]:
    return {
        "full": Workload(GroupedDecoder(32000, 1024, 8, 16, 4, 2816, experts=8, **fields), (8, 2048)),
        "cpu": Workload(GroupedDecoder(4096, 512, 2, 8, 2, 704, experts=8, **fields), (1, 1024)),
        "tiny": Workload(GroupedDecoder(100, 64, 1, 4, 2, 64, experts=4, **fields), (2, 32)),
    }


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
    "scanned": {
        size: Workload(Scanned(*_GROUPED[size]), shape)
        for size, shape in zip(SIZES, [(2, 4096), (1, 2048), (2, 32)], strict=True)
    },
    "encoder": _encoder(attention_dropout=0.0),
    "bert": _encoder(attention_dropout=0.1),
    "experts": _experts(),
    "sorted-experts": _experts(mixture=SortedExperts),
    "prefill": _serving(full=(4, 4096, 4096), cpu=(1, 2048, 2048), tiny=(2, 32, 64)),
    "decode": _serving(full=(8, 1, 2048), cpu=(4, 1, 1024), tiny=(2, 1, 64)),
    "lstm": {
        "full": Workload(Recurrent(10240, 1024, 2), (128, 128)),
        "cpu": Workload(Recurrent(256, 512, 2), (16, 64)),
        "tiny": Workload(Recurrent(100, 64, 1), (2, 8)),
    },
    "mobilenet": {
        "full": Workload(MobileNetV2(), (128, 224, 224, 3)),
        "cpu": Workload(MobileNetV2(), (4, 128, 128, 3)),
        "tiny": Workload(MobileNetV2((1, 2), classes=32), (4, 32, 32, 3)),
    },
    "convnext": {
        "full": Workload(ConvNeXt(), (128, 224, 224, 3)),
        "cpu": Workload(ConvNeXt((1, 1, 2, 1)), (4, 128, 128, 3)),
        "tiny": Workload(ConvNeXt((1, 1), 16, 32), (4, 32, 32, 3)),
    },
    "unet": {
        "full": Denoising(UNet(), (64, 64, 64, 3)),
        "cpu": Denoising(UNet((1, 1), 64), (4, 32, 32, 3)),
        "tiny": Denoising(UNet((1,), 16), (2, 16, 16, 3)),
    },
    "resnet": _resnet("NHWC", train=True),
    "resnet-nchw": _resnet("NCHW", train=True),
    "resnet-infer": _resnet("NHWC", train=False),
    "resnet-nchw-infer": _resnet("NCHW", train=False),
}
