"""The passes treat the edge of an op as they would the primitives in it."""

import jax
from jax import lax

from ampjax import amp_jit, explain, ops
from tests.support import Draws, equations, rel_error

draw = Draws()
ARGS = draw.normal(4, 16, 16, 16), draw.normal(16, 16, 3, 3) / 12, draw.normal(16)


def network(x, w, bias):
    for _ in range(3):
        x = ops.conv2d(x, w, bias=bias, padding=1, fuse_relu=True)
        x = lax.reduce_window(x, -float("inf"), lax.max, (1, 1, 2, 2), (1,) * 4, "SAME")
    return ops.conv2d(x, w)


def test_a_layout_carries_from_op_to_op():
    fn = amp_jit(network, level="O0", layout="NHWC")
    assert sum(eqn.primitive.name == "transpose" for eqn in equations(fn, *ARGS)) == 2
    assert rel_error(fn(*ARGS), network(*ARGS)) < 1e-5


def test_o2_stores_half_between_ops():
    fn = amp_jit(network, level="O2")
    stored = [e.outvars[0].aval.dtype.name for e in equations(fn, *ARGS) if e.primitive.name == "ampjax_op"]
    assert stored == ["bfloat16"] * 3 + ["float32"]
    assert rel_error(fn(*ARGS), jax.jit(network)(*ARGS)) < 2e-2


def test_explain_shows_the_attributes():
    report = explain(amp_jit(network), *ARGS)
    found = [record for record in report.records() if record["stage"] == "attributes"]
    assert [record["choice"] for record in found] == ["conv2d(fuse_relu=True)"] * 3 + ["conv2d()"]
    assert all(__file__ in record["line"] for record in found)
    assert "Ops with attributes" in str(report)
