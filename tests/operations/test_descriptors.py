import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

from ampjax.ops import ActivationDescriptor, TensorDescriptor


def test_strides_are_those_of_numpy():
    array = np.zeros((2, 6, 5, 4), np.float16)
    described = TensorDescriptor.of(array)
    assert described.strides == tuple(stride // 2 for stride in array.strides)
    assert (described.dims, described.nbytes) == (array.shape, array.nbytes)


@pytest.mark.parametrize(("layout", "dims"), [("NCHW", (2, 3, 5, 4)), ("NHWC", (2, 6, 5, 2))])
def test_a_group_divides_the_channels_and_keeps_the_strides(layout, dims):
    group = TensorDescriptor("float32", (2, 6, 5, 4), layout, groups=2)
    assert (group.dims, group.strides) == (dims, (120, 20, 4, 1))


def test_equal_descriptors_are_one_frozen_key():
    keys = {TensorDescriptor(jnp.bfloat16, [2, 3]), TensorDescriptor("bfloat16", (2, 3))}
    keys |= {ActivationDescriptor("elu"), ActivationDescriptor("elu", 1)}
    assert len(keys) == 2
    for key in keys:
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(key, dataclasses.fields(key)[0].name, None)


@pytest.mark.parametrize(
    ("mode", "coefficient", "reference"),
    [
        ("identity", None, lambda x: x),
        ("relu", None, lambda x: np.maximum(x, 0)),
        ("clipped_relu", 2, lambda x: np.clip(x, 0, 2)),
        ("elu", 0.5, lambda x: np.where(x > 0, x, 0.5 * np.expm1(x))),
        ("sigmoid", None, lambda x: 1 / (1 + np.exp(-x))),
        ("tanh", None, np.tanh),
        ("swish", 2, lambda x: x / (1 + np.exp(-2 * x))),
    ],
)
def test_modes_propagate_nan_unless_told_not_to(mode, coefficient, reference):
    x = np.float32([-3, -0.5, 0, 1, 4, np.nan])
    np.testing.assert_allclose(ActivationDescriptor(mode, coefficient)(x), reference(x), rtol=1e-6)
    hiding = ActivationDescriptor(mode, coefficient, propagate_nan=False)
    np.testing.assert_allclose(hiding(x), reference(np.nan_to_num(x)), rtol=1e-6)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: TensorDescriptor(jnp.int32, (2,)), "but got int32"),
        (lambda: TensorDescriptor("float32", (2, -1)), r"dims must be .* \(2, -1\)"),
        (lambda: TensorDescriptor("float32", (2, 3), "CHWN"), "but got 'CHWN'"),
        (lambda: TensorDescriptor("float32", (2, 3), groups=2), "groups=2 does not divide"),
        (lambda: TensorDescriptor("float32", (2, 3), groups=0), "positive integer"),
        (lambda: ActivationDescriptor("gelu"), "mode must be one of identity"),
        (lambda: ActivationDescriptor("clipped_relu"), "needs its ceiling"),
        (lambda: ActivationDescriptor("tanh", 2.0), "tanh has no coefficient"),
    ],
)
def test_bad_descriptors(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
