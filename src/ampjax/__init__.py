"""Mixed precision, layout tuning and fused kernels for unmodified float32 JAX code."""

from ampjax import layout, ops
from ampjax.api import amp, amp_jit
from ampjax.policy import Level, OpLists, amp_scope

__all__ = ["Level", "OpLists", "amp", "amp_jit", "amp_scope", "layout", "ops"]
