"""Attention that never stores its matrix of scores."""

from __future__ import annotations

import functools

from ampjax.ops import attention_blockwise as blockwise
from ampjax.ops.attention_spec import Spec, plain
from ampjax.ops.fused import FusedOp


def fused_attention(spec: Spec) -> FusedOp:
    return FusedOp(*(functools.partial(fn, spec) for fn in (plain, blockwise.forward, blockwise.backward)))
