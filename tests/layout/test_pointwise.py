import jax
import pytest
from jax import lax

from ampjax import amp
from ampjax.layout import autotune
from tests.layout.helpers import SHAPE, check, loss_of, nodes, normal


@pytest.fixture(autouse=True)
def on_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def convolutions(fn, *args):
    return sum(node.name == "conv_general_dilated" for node in nodes(fn, *args))


def pointwise(stride=(1, 1), padding=((0, 0), (0, 0)), filters="OIHW", **options):
    layouts = "NCHW", filters, "NCHW"
    return lambda x, w: lax.conv_general_dilated(x, w, stride, padding, dimension_numbers=layouts, **options)


@pytest.mark.parametrize(
    ("options", "filter_shape", "forward", "with_gradients"),
    [
        ({}, (5, 4, 1, 1), 0, 0),
        ({"filters": "IOHW"}, (4, 5, 1, 1), 0, 0),
        ({"stride": (2, 3)}, (5, 4, 1, 1), 0, 1),
        ({"padding": [(0, -1), (0, 0)]}, (5, 4, 1, 1), 0, 1),
        ({"padding": [(0, 1), (0, 0)]}, (5, 4, 1, 1), 1, 2),
        ({"padding": [(1, 0), (0, 0)]}, (5, 4, 1, 1), 1, 3),
        ({"lhs_dilation": (2, 1)}, (5, 4, 1, 1), 1, 2),
        ({"feature_group_count": 2}, (6, 2, 1, 1), 1, 3),
        ({"filters": "HWIO"}, (1, 1, 4, 5), 1, 3),
        ({}, (5, 4, 6, 10), 1, 3),
    ],
)
def test_which_convolutions_become_matmuls(options, filter_shape, forward, with_gradients):
    fn, args = pointwise(**options), (normal(*SHAPE), normal(*filter_shape))
    check(fn, *args, layout="auto")
    assert convolutions(autotune(fn), *args) == forward
    assert convolutions(autotune(jax.value_and_grad(loss_of(fn), (0, 1))), *args) == with_gradients


def test_a_named_layout_and_mixed_precision_keep_their_convolutions():
    args = normal(*SHAPE), normal(5, 4, 1, 1)
    assert convolutions(autotune(pointwise(), "NHWC"), *args) == 1
    assert convolutions(amp(pointwise(), block="conv"), *args) == 1


def test_precision_is_kept():
    found = nodes(autotune(pointwise(precision="highest")), normal(*SHAPE), normal(5, 4, 1, 1))
    assert [n.params["precision"] for n in found if n.name == "dot_general"] == [(lax.Precision.HIGHEST,) * 2]
