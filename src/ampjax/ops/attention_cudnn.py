"""Attention by cuDNN's flash kernels, which compute `softmax(scale * q · k + bias) · v` in half."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

# `jax.nn` rounds the kernel's statistics to half, and does not say beforehand what cuDNN takes.
from jax._src.cudnn import fused_attention_stablehlo as cudnn

from ampjax.core import devices, tracing, walker
from ampjax.ops import attention_blockwise as blockwise
from ampjax.ops.attention_sharding import KEYS, QUERIES, ROWS, SCORES, partitioned
from ampjax.ops.attention_spec import MASKED, Axes, Band, Spec, Step
from ampjax.ops.scaling import lacks_range, scaled

# float32 loses much of a score that is added to a bias below this. cuDNN would not lose the same.
_ABSORBING = -1e5
# The kernel stores sums of thousands of cotangents in half.
_HEADROOM = 14
_FORWARD, _BACKWARD = "dot_product_attention_fwd_wrapper", "dot_product_attention_bwd_wrapper"


def why_not(spec: Spec) -> str | None:
    """Why cuDNN cannot run an attention, or None if it can."""
    try:
        version = cudnn.check_cudnn_version()
    except RuntimeError:
        return "cuDNN is not installed"
    if (devices.cuda_capability() or 8) < 8:
        return "cuDNN's attention needs an Ampere or later GPU"
    if spec.dtype not in (jnp.bfloat16, jnp.float16):
        return "cuDNN needs half operands"
    if jax.sharding.get_abstract_mesh().explicit_axes:
        return "cuDNN's results do not carry explicit shardings"
    call = _Call(spec)
    if reason := call.why_not():
        return reason
    q, k, v = (jax.ShapeDtypeStruct(spec.shape(axes), spec.dtype) for axes in call.operand_axes)
    try:
        cudnn.check_is_flash_attention(
            q, k, v, cudnn.AttentionLayout.BTNH.value, version, call.has_bias, True
        )
    except NotImplementedError as error:
        return f"cuDNN refuses its shape ({error})"
    return None


@dataclasses.dataclass(frozen=True)
class _Call:
    """A spec in cuDNN's terms."""

    spec: Spec

    def why_not(self) -> str | None:
        spec = self.spec
        if spec.weights:
            return "cuDNN cannot apply the same dropout mask"
        masked = False
        for step in spec.scores:
            masked |= step.op == "mask"
            if step in self.gains and (masked or spec.column in self._labels([step])):
                return "cuDNN cannot scale the scores in that way"
            if step.op not in ("mul", "div", "add", "sub", "mask", "penalty", "promise"):
                return f"cuDNN cannot apply {step.op} to the scores"
        if any(fill > MASKED for fill in self.fills):
            return f"cuDNN cannot fill masked scores with {max(self.fills)}"
        in_q, in_k, in_v = ({*spec.batch} & {*sum(axes, ())} for axes in spec.inputs[:3])
        if in_q != {*spec.batch} or in_k != in_v:
            return "cuDNN cannot broadcast its operands in that way"
        batch, heads = self.bias_axes[:2]
        if batch and heads and all(math.prod(spec.shape(x)) < self._size for x in spec.inputs[3:]):
            return "cuDNN would need a mask for every head of every example"
        return None

    @functools.cached_property
    def operand_axes(self) -> tuple[Axes, Axes, Axes]:
        """Batch, sequence, heads and features. Heads are what follows the sequence in q, so nothing moves."""
        spec = self.spec
        order, in_k = sum(spec.inputs[0], ()), sum(spec.inputs[1], ())
        shared = tuple(label for label in spec.batch if label in in_k)
        groups = tuple(label for label in spec.batch if label not in in_k)
        leading = order[: order.index(spec.row)] if spec.row in order else order
        batch = tuple(label for label in shared if label in leading)
        batch = batch[:-1] if batch == shared and len(batch) > 1 else batch
        heads = tuple(label for label in shared if label not in batch)
        keys = batch, (spec.column,), heads
        return (batch, (spec.row,), heads + groups, spec.depth), (*keys, spec.depth), (*keys, spec.features)

    @property
    def output_axes(self) -> Axes:
        return (*self.operand_axes[0][:3], self.spec.features)

    @property
    def row_axes(self) -> Axes:
        batch, rows, heads, _ = self.operand_axes[0]
        return batch, heads, rows

    @property
    def bias_axes(self) -> Axes:
        varies = self._labels(self.offsets and (*self.offsets, *self.gains))
        batch, heads, rows = self.row_axes
        return (
            *(labels if varies & {*labels} else () for labels in (batch, heads)),
            rows,
            (self.spec.column,),
        )

    @functools.cached_property
    def gains(self) -> list[Step]:
        """The multiplications that are not known beforehand, and so are applied to q."""
        return [step for step in self.spec.scores if step.op in ("mul", "div") and not step.factor]

    @functools.cached_property
    def offsets(self) -> list[Step]:
        """The masks and biases, without the band if cuDNN's flags say all there is to say."""
        steps = [step for step in self.spec.scores if step.op not in ("mul", "div")]
        return [] if self.causal and all(map(self.spec.in_band, steps)) else steps

    @property
    def has_bias(self) -> bool:
        return bool(self.offsets)

    @property
    def causal(self) -> bool:
        (band, _), (rows, columns) = self.spec.visible, self.spec.lengths
        return band.high == 0 and band.low <= 0 and rows == columns

    @functools.cached_property
    def fills(self) -> set[float]:
        """What the masks leave in a score, once it has been scaled."""
        fills: set[float] = set()
        for step in self.spec.scores:
            fills = fills | {step.fill} if step.op == "mask" else {x * (step.factor or 1) for x in fills}
        return fills

    @property
    def plain_masks(self) -> bool:
        """Whether a row with no visible key is simply uniform."""
        only_masks = all(step.op == "mask" for step in self.offsets)
        lowest = float(jnp.finfo(jnp.float32).min)
        return only_masks and len(self.fills) == 1 and min(self.fills) >= lowest

    @property
    def _size(self) -> int:
        return math.prod(self.spec.shape(self.bias_axes))

    def _labels(self, steps: Sequence[Step]) -> set[int]:
        parts = (part for step in steps for part in step.parts())
        layouts = (self.spec.inputs[part.leaf] if part.op == "input" else (part.leaf,) for part in parts)
        return {label for axes in layouts for labels in axes for label in labels}

    def spread(self, x: jax.Array, want: Axes) -> jax.Array:
        """From an array that broadcasts against the standard scores."""
        spec = self.spec
        every = (*spec.batch, spec.row, spec.column)
        have = tuple((label,) if label in sum(want, ()) else () for label in every)
        return spec.arrange(jnp.broadcast_to(x, spec.shape(have)), have, want)

    def operands(self, *args: jax.Array) -> list[jax.Array]:
        spec = self.spec
        q, k, v = map(spec.arrange, args, spec.inputs, self.operand_axes)
        if self.gains:
            gain = spec.apply(self.gains, jnp.ones((), spec.wide), spec.parts(args))
            q = q * self.spread(gain, self.operand_axes[0][:3])[..., None]
        return [q, k, v]

    def mask(self, args: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
        """The mask, with empty rows opened up so that the kernel stays finite, and which those are."""
        parts = self.spec.parts(args)
        keep = functools.reduce(jnp.logical_and, (self.spec.operand(step, parts) for step in self.offsets))
        keep = self.spread(keep, self.bias_axes)
        empty = ~keep.any(-1, keepdims=True)
        return keep | empty, empty.swapaxes(1, 2)

    def bias(self, *args: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The bias, less each row's maximum so that what matters survives rounding, and that maximum."""
        spec = self.spec
        bias = self.spread(
            spec.apply(spec.scores, jnp.zeros((), spec.wide), spec.parts(args)), self.bias_axes
        )
        top = lax.stop_gradient(bias).max(-1, keepdims=True)
        return jnp.maximum(bias - top, cudnn.get_large_negative_number(spec.dtype)), top[..., 0]

    def usable(self, top: jax.Array) -> jax.Array:
        """Whether no row is so masked that the original's result depends on how."""
        return jnp.all(top > max([_ABSORBING, self.spec.visible[1] / 2, *(fill / 2 for fill in self.fills)]))

    def kernel(self, q: jax.Array, k: jax.Array, v: jax.Array, **masks: Any) -> Sequence[jax.Array]:
        """The output, and the logarithm of each row's sum."""

        def step(node: Any, inputs: list[jax.Array]) -> Sequence[Any]:
            if node.name == _FORWARD:
                return _launch(node.primitive, inputs, node.params, [QUERIES, ROWS])
            return walker.evaluate(node.bodies[0], inputs, step) if node.bodies else walker.bind(node, inputs)

        graph, _ = tracing.trace(lambda q, k, v, masks: self.by_jax(q, k, v, **masks), q, k, v, masks)
        return walker.evaluate(graph, jax.tree.leaves((q, k, v, masks)), step)

    def by_jax(self, q: jax.Array, k: jax.Array, v: jax.Array, **masks: Any) -> tuple[jax.Array, jax.Array]:
        spec, band = self.spec, self.spec.visible[0]
        sliding = self.causal and not masks and band != Band(high=0)
        return cudnn.dot_product_attention(
            q,
            k,
            v,
            **masks,
            scale=math.prod((step.factor or 1.0 for step in spec.scores), start=1.0),
            mask_type=cudnn.MaskType.CAUSAL if self.causal else cudnn.MaskType.NO_MASK,
            sliding_window_length=int(1 - band.low) if sliding else None,
            return_residual=True,
        )


def forward(spec: Spec, *args: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    call = _Call(spec)
    q, k, v = (x.astype(spec.dtype) for x in call.operands(*args))

    def result(found: Sequence[jax.Array], shift: Any = 0.0) -> Any:
        out, log_sum = found
        rows = (jnp.zeros_like(log_sum) + shift, log_sum)
        out = spec.arrange(out.astype(spec.output_dtype), call.output_axes, spec.output)
        return out, tuple(spec.arrange(x, call.row_axes, spec.residual_axes) for x in rows)

    if not call.has_bias:
        return result(call.kernel(q, k, v))
    if call.plain_masks:
        mask, empty = call.mask(args)
        out, log_sum = call.kernel(q, k, v, mask=mask)
        mean = v.mean(1, spec.wide, keepdims=True).astype(out.dtype).repeat(q.shape[2] // v.shape[2], 2)
        return result([jnp.where(empty, mean, out), log_sum])
    bias, top = call.bias(*args)
    return lax.cond(
        call.usable(top),
        lambda: result(call.kernel(q, k, v, bias=bias.astype(spec.dtype)), top),
        lambda: blockwise.forward(spec, *args),
    )


def backward(
    spec: Spec, args: Sequence[jax.Array], out: jax.Array, residuals: Any, cotangent: jax.Array, wanted: tuple
) -> list[jax.Array | None]:
    call = _Call(spec)
    in_blocks = functools.partial(blockwise.backward, spec, args, out, residuals, cotangent, wanted)
    has_dbias = call.has_bias and not call.plain_masks and any(wanted[3:])
    if has_dbias and call.bias_axes[:2] != ((), call.row_axes[1]):  # The one shape that every cuDNN takes.
        return in_blocks()
    out, g = (spec.arrange(x, spec.output, call.output_axes) for x in (out, cotangent))
    saved = out.astype(spec.dtype), spec.arrange(residuals[1], spec.residual_axes, call.row_axes)
    operands = [x.astype(spec.dtype) for x in call.operands(*args)]

    def pull(g: jax.Array, **masks: jax.Array) -> list[jax.Array]:
        if not lacks_range(spec.dtype):
            return _kernel_pullback(call, operands, masks, saved, g.astype(spec.dtype), has_dbias)
        g, unscale = scaled(g, spec.dtype, _HEADROOM)
        return [x * unscale for x in _kernel_pullback(call, operands, masks, saved, g, has_dbias)]

    def result(cotangents: list[jax.Array]) -> list[jax.Array | None]:
        # In the cotangents' dtype, so that nothing is rounded or widened on the way to the user's layout.
        dtype = cotangents[0].dtype
        moving = {i: args[i].astype(dtype) if i < 3 else args[i] for i, flag in enumerate(wanted) if flag}

        def prepare(moving: dict[int, jax.Array]) -> list[jax.Array]:
            given = [moving.get(i, x) for i, x in enumerate(args)]
            return [
                x.astype(dtype)
                for x in (*call.operands(*given), *(call.bias(*given)[:1] if has_dbias else ()))
            ]

        return spec.gradients(args, *jax.vjp(prepare, moving)[1](cotangents))

    if not call.has_bias:
        return result(pull(g))
    if call.plain_masks:
        mask, empty = call.mask(args)
        dq, dk, dv = pull(jnp.where(empty, 0, g), mask=mask)
        share = jnp.where(empty, g, 0).sum(1, spec.wide, keepdims=True) / dv.shape[1]
        share = share.reshape(len(dv), 1, dv.shape[2], -1, dv.shape[3]).sum(3)
        return result([dq, dk, (dv + share).astype(dv.dtype)])
    bias, top = call.bias(*args)
    return lax.cond(call.usable(top), lambda: result(pull(g, bias=bias.astype(spec.dtype))), in_blocks)


def _kernel_pullback(
    call: _Call, operands: list[jax.Array], masks: dict, saved: Any, cotangent: jax.Array, has_dbias: bool
) -> list[jax.Array]:
    """The backward kernel alone: JAX's own VJP, with the saved results in place of its forward kernel."""

    def vjp(operands: list[jax.Array], masks: dict, cotangent: jax.Array) -> list[jax.Array]:
        def run(q: jax.Array, k: jax.Array, v: jax.Array, *bias: jax.Array) -> jax.Array:
            return call.by_jax(q, k, v, **masks | dict(zip(["bias"], bias, strict=False)))[0]

        return list(jax.vjp(run, *operands, *([masks["bias"]] if has_dbias else []))[1](cotangent))

    def step(node: Any, inputs: list[jax.Array]) -> Sequence[Any]:
        if node.name == _FORWARD:
            return saved
        if node.name == _BACKWARD:  # JAX asks for a bias's gradient regardless.
            params = node.params | {"variadic_args": (bool(masks), has_dbias)}
            results = _launch(node.primitive, inputs, params, [QUERIES, KEYS, KEYS, SCORES][: 3 + has_dbias])
            return [*results, None][: len(node.outputs)]
        return walker.bind(node, inputs)

    graph, _ = tracing.trace(vjp, operands, masks, cotangent)
    graph.prune()
    return walker.evaluate(graph, jax.tree.leaves((operands, masks, cotangent)), step)


def _launch(wrapper: Any, inputs: list[jax.Array], params: dict, results: list[str]) -> Sequence[jax.Array]:
    """Runs the kernel inside one of JAX's wrapper primitives. The operands that it does not use are empty."""
    roles = [QUERIES, KEYS, KEYS, SCORES, *(ROWS if x.ndim == 3 else QUERIES for x in inputs[4:])]
    unused = [None if x.size else x.dtype for x in inputs]

    def kernel(*used: jax.Array) -> Sequence[jax.Array]:
        given = iter(used)
        return wrapper.impl(
            *(next(given) if dtype is None else jnp.zeros(0, dtype) for dtype in unused), **params
        )

    used = [i for i, x in enumerate(inputs) if x.size]
    return partitioned(kernel, [inputs[i] for i in used], [roles[i] for i in used], results)
