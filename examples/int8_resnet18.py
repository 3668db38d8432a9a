"""Quantises timm's pretrained ResNet-18 to int8 with ampjax.ops, and classifies photos with it.

Each convolution, with its batch norm, residual and relu, is one op from bytes to bytes. It is calibrated
on one half of the photos and tried on the other, and then the halves swap.
"""

import jax
import numpy as np
from huggingface_hub import hf_hub_download
from jax import lax
from resnet18_photos import load_photos, preprocess, resnet18
from safetensors.numpy import load_file

from ampjax import ops


def fold_batch_norms(weights):
    """The filter and bias of each convolution."""
    layers = {}
    for conv in (name.removesuffix(".weight") for name, w in weights.items() if w.ndim == 4):
        norm = conv.replace("conv", "bn").replace("downsample.0", "downsample.1")
        factor = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + 1e-5)
        bias = weights[f"{norm}.bias"] - factor * weights[f"{norm}.running_mean"]
        layers[conv] = weights[f"{conv}.weight"] * factor[:, None, None, None], bias
    return layers


def features(layers, scales, images, seen=None):
    """The network up to its pooled features: in int8, or in float32 if `scales` is None.

    An activation is an array and its scale. `seen` collects each layer's input and result.
    """

    def conv(name, source, stride=1, residual=(None, 1.0), relu=True):
        (w, bias), (x, scale_in), int8 = layers[name], source, {}
        if scales:
            int8 = {
                "mkldnn_data_type": "int8",
                "Scale_in": scale_in,
                "Scale_weights": ops.int8_scale(w, axis=0),
                "Scale_in_eltwise": residual[1],
                "Scale_out": scales[name],
            }
        options = {"stride": stride, "padding": w.shape[-1] // 2, "data_format": "NHWC", "fuse_relu": relu}
        y = ops.conv2d(x, w, bias=bias, residual=residual[0], **options, **int8)
        if seen is not None:
            seen[name] = np.asarray(x), np.asarray(y)
        return y, scales[name] if scales else 1.0

    x, scale = conv("conv1", (images.transpose(0, 2, 3, 1), scales and scales["images"]), stride=2)
    edges = [(0, 0), (1, 1), (1, 1), (0, 0)]
    x = lax.reduce_window(x, x.dtype.type(0), lax.max, (1, 3, 3, 1), (1, 2, 2, 1), edges), scale
    for block in (f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)):
        stride = 2 if f"{block}.downsample.0" in layers else 1
        shortcut = conv(f"{block}.downsample.0", x, stride, relu=False) if stride == 2 else x
        x = conv(f"{block}.conv2", conv(f"{block}.conv1", x, stride), residual=shortcut)
    return x[0].mean((1, 2)) / x[1]


def calibrate(layers, images):
    """The layers with corrected biases, and the scale of each activation."""
    seen, corrected = {}, {}
    pooled = features(layers, None, images, seen)
    scales = {"images": ops.int8_scale(images), "features": ops.int8_scale(pooled, dtype="uint8")}
    for name, (x, y) in seen.items():
        scales[name] = ops.int8_scale(y, dtype="uint8" if y.min() >= 0 else "int8")  # uint8 follows a relu.
        # Inputs are positive, so rounding a filter shifts the mean of its result. The bias takes that back.
        w, bias = layers[name]
        scale = np.reshape(ops.int8_scale(w, axis=0), (-1, 1, 1, 1))
        corrected[name] = w, bias + (w - np.rint(w * scale) / scale).sum((2, 3)) @ x.mean((0, 1, 2))
    return corrected, scales


def int8_resnet18(weights, layers, scales, images):
    head = weights["fc.weight"].T
    return ops.matmul(
        ops.quantize(features(layers, scales, images), scales["features"], dtype="uint8"),
        head,
        bias=weights["fc.bias"],
        mkldnn_data_type="int8",
        Scale_x=scales["features"],
        Scale_y=ops.int8_scale(head, axis=1),
        force_fp32_output=True,
    )


def main():
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    layers, photos = fold_batch_norms(weights), load_photos()
    images = np.stack([preprocess(photo) for photo in photos.values()])
    expected = np.asarray(jax.jit(resnet18)(weights, images))

    logits = np.empty_like(expected)
    for half in (0, 1):
        corrected, scales = calibrate(layers, images[1 - half :: 2])
        logits[half::2] = int8_resnet18(weights, corrected, scales, images[half::2])

    changed = np.flatnonzero(logits.argmax(axis=-1) != expected.argmax(axis=-1))
    error = np.sqrt(np.mean((logits - expected) ** 2))
    print(f"int8 has float32's top-1 on {len(images) - len(changed)} of {len(images)} photos")
    print(f"logits differ by {error:.3f} (root mean square), and their deviation is {expected.std():.3f}")
    for photo in changed:
        gap = expected[photo].max() - expected[photo, logits[photo].argmax()]
        print(f"    {list(photos)[photo]} takes a class that float32 puts {gap:.3f} behind its first")


if __name__ == "__main__":
    main()
