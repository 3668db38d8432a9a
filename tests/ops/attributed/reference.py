"""The ops in NumPy alone, in float64 or int64."""

import numpy as np
from scipy import special


def conv2d(x, w, stride=(1, 1), padding=((0, 0), (0, 0)), dilation=(1, 1), groups=1):
    wide = np.float64 if x.dtype.kind == "f" else np.int64
    x, w = np.pad(x.astype(wide), [(0, 0), (0, 0), *padding]), w.astype(wide)
    span = [(k - 1) * d + 1 for k, d in zip(w.shape[2:], dilation, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(x, span, (2, 3))
    windows = windows[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]
    parts = zip(np.split(windows, groups, 1), np.split(w, groups), strict=True)
    return np.concatenate([np.einsum("nchwij,ocij->nohw", *part) for part in parts], 1)


def conv2d_transpose(x, w, stride, padding=((0, 0), (0, 0)), extra=(0, 0), dilation=(1, 1), groups=1):
    """Each pixel stamps the filter onto the result."""
    (n, _, h, width), (_, outputs, kh, kw), (sh, sw), (dh, dw) = x.shape, w.shape, stride, dilation
    size = (h - 1) * sh + (kh - 1) * dh + 1 + extra[0], (width - 1) * sw + (kw - 1) * dw + 1 + extra[1]
    y = np.zeros((n, groups, outputs, *size))
    x = x.reshape(n, groups, -1, h, width).astype(float)
    w = w.reshape(groups, -1, outputs, kh, kw).astype(float)
    for i, j in np.ndindex(kh, kw):
        stamp = np.einsum("ngchw,gco->ngohw", x, w[..., i, j])
        y[..., i * dh :: sh, j * dw :: sw][..., :h, :width] += stamp
    (top, bottom), (left, right) = padding
    return y.reshape(n, -1, *size)[..., top : size[0] - bottom, left : size[1] - right]


def filter_gradient(x, w, cotangent, **geometry):
    basis = np.eye(w.size).reshape(-1, *w.shape)
    return np.reshape([(conv2d(x, unit, **geometry) * cotangent).sum() for unit in basis], w.shape)


def channels(vector):
    return np.reshape(vector, (-1, 1, 1))


def nhwc(x):
    return x.transpose(0, 2, 3, 1)


def softplus(x):
    return np.logaddexp(x, 0)


def saturate(x, dtype=np.int8):
    return np.clip(np.rint(x), np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def bfloat16(x):
    bits = x.astype(np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)


ACTIVATIONS = {
    "relu": lambda x, a=0: np.where(x > 0, x, a * x),
    "leaky_relu": lambda x, a=0.01: np.where(x > 0, x, a * x),
    "clip": np.clip,
    "relu6": lambda x, a=0, b=6: np.clip(x, a, b),
    "swish": lambda x, a=1: x * special.expit(a * x),
    "hard_sigmoid": lambda x, a=1 / 6, b=0.5: np.clip(a * x + b, 0, 1),
    "hard_swish": lambda x, a=1 / 6, b=0.5: x * np.clip(a * x + b, 0, 1),
    "gelu": lambda x: x * special.ndtr(x),
    "gelu_erf": lambda x: x * special.ndtr(x),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "mish": lambda x: x * np.tanh(softplus(x)),
    "abs": np.abs,
    "sqrt": np.sqrt,
    "sigmoid": special.expit,
    "tanh": np.tanh,
}


def assert_close(got, want, tolerance=2e-5):
    assert got.shape == want.shape
    if want.dtype.itemsize == 1:  # float32 may round a near tie the other way.
        assert got.dtype == want.dtype
        gaps = np.abs(np.asarray(got).astype(int) - want)
        assert gaps.max() <= 1
        assert gaps.mean() < 0.01
    else:
        np.testing.assert_allclose(np.asarray(got, float), want, atol=tolerance * np.abs(want).max())
