"""Mixed precision, layout tuning and fused kernels for unmodified float32 JAX code."""

from ampjax import layout, ops
from ampjax.api import amp, amp_jit
from ampjax.loss_scale import LossScale
from ampjax.parameters import cast_parameters, with_master_weights
from ampjax.policy import Level, OpLists, amp_scope
from ampjax.report import check, compare, explain

__all__ = [
    "Level",
    "LossScale",
    "OpLists",
    "amp",
    "amp_jit",
    "amp_scope",
    "cast_parameters",
    "check",
    "compare",
    "explain",
    "layout",
    "ops",
    "with_master_weights",
]
