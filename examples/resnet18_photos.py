"""Classifies photos with timm's pretrained ResNet-18, in plain JAX and NCHW, in float32 and with ampjax.

Downloads timm/resnet18.a1_in1k (47 MB, Apache-2.0). The photos come with scikit-image and scikit-learn.
"""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import skimage.data
from huggingface_hub import hf_hub_download
from jax import lax
from measures import TRUE_ROUNDING, half_share
from PIL import Image, ImageOps
from safetensors.numpy import load_file
from sklearn.datasets import load_sample_image

from ampjax import amp_jit


def resnet18(weights, images):
    def conv_norm(x, conv, norm, stride=1):
        kernel = weights[f"{conv}.weight"]
        x = lax.conv_general_dilated(x, kernel, (stride, stride), [(kernel.shape[-1] // 2,) * 2] * 2)
        scale, bias, mean, variance = (
            weights[f"{norm}.{name}"][:, None, None]
            for name in ("weight", "bias", "running_mean", "running_var")
        )
        return (x - mean) * lax.rsqrt(variance + 1e-5) * scale + bias

    x = jax.nn.relu(conv_norm(images, "conv1", "bn1", stride=2))
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, 3, 3), (1, 1, 2, 2), [(0, 0), (0, 0), (1, 1), (1, 1)])
    for block in (f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)):
        stride = 2 if f"{block}.downsample.0.weight" in weights else 1
        y = jax.nn.relu(conv_norm(x, f"{block}.conv1", f"{block}.bn1", stride))
        y = conv_norm(y, f"{block}.conv2", f"{block}.bn2")
        if stride == 2:
            x = conv_norm(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = jax.nn.relu(x + y)
    return x.mean(axis=(2, 3)) @ weights["fc.weight"].T + weights["fc.bias"]


def load_photos():
    names = ["astronaut", "brick", "camera", "chelsea", "clock", "coffee", "coins", "grass", "moon", "rocket"]
    names += ["gravel", "hubble_deep_field"]
    photos = {name: getattr(skimage.data, name)() for name in names}
    photos["motorcycle"] = skimage.data.stereo_motorcycle()[0]
    return photos | {name: load_sample_image(f"{name}.jpg") for name in ("china", "flower")}


def preprocess(photo):
    """The model's own recipe: a bicubic resize, the central 95%, and ImageNet's mean and deviation."""
    image = ImageOps.fit(
        Image.fromarray(photo).convert("RGB"), (224, 224), Image.Resampling.BICUBIC, bleed=0.025
    )
    pixels = (np.asarray(image) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return pixels.transpose(2, 0, 1).astype(np.float32)


def main():
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    # timm's repository has no class names.
    classes = json.loads(Path(hf_hub_download("microsoft/resnet-50", "config.json")).read_text())["id2label"]
    photos = load_photos()
    images = np.stack([preprocess(photo) for photo in photos.values()])

    expected = np.asarray(jax.jit(resnet18)(weights, images))
    for name, probabilities in zip(photos, jax.nn.softmax(expected), strict=True):
        print(f"{name:18} {probabilities.max():4.0%}  {classes[str(probabilities.argmax())].split(',')[0]}")

    print()
    for level in ("O1", "O2"):
        for dtype in ("bfloat16", "float16"):
            model = amp_jit(resnet18, level=level, dtype=dtype, compiler_options=TRUE_ROUNDING)
            logits = np.asarray(model(weights, images))
            changed = np.flatnonzero(logits.argmax(axis=-1) != expected.argmax(axis=-1))
            same = len(images) - len(changed)
            print(
                f"{level} {dtype:8}  float32's top-1 on {same} of {len(images)} photos, "
                f"logits within {np.abs(logits - expected).max():.3f}, "
                f"{half_share(model, weights, images):.1%} of multiply-adds in half"
            )
            for photo in changed:
                gap = expected[photo].max() - expected[photo, logits[photo].argmax()]
                print(f"    {list(photos)[photo]} takes a class that float32 puts {gap:.3f} behind its first")


if __name__ == "__main__":
    main()
