"""The forward passes of models.py in PyTorch, on the same weights, so that the results can be compared."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.models import Decoder, ResNet, ViT

Weights = dict[str, Any]
FLAX_NORM_EPSILON = 1e-6


def dense(weights: Weights, x: Tensor) -> Tensor:
    return F.linear(x, weights["kernel"], weights.get("bias"))


def norm(weights: Weights, x: Tensor) -> Tensor:
    if "bias" in weights:
        return F.layer_norm(x, x.shape[-1:], weights["scale"], weights["bias"], FLAX_NORM_EPSILON)
    return F.rms_norm(x, x.shape[-1:], weights["scale"], FLAX_NORM_EPSILON)


def rotary(x: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    frequency = 1e4 ** (-torch.arange(half, device=x.device) / half)
    angle = torch.arange(x.shape[2], device=x.device)[:, None] * frequency
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * angle.cos() - b * angle.sin(), b * angle.cos() + a * angle.sin()], -1).to(x.dtype)


def block(weights: Weights, x: Tensor, heads: int, *, causal: bool, llama: bool) -> Tensor:
    qkv = dense(weights["qkv"], norm(weights["attention_norm"], x))
    q, k, v = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in qkv.chunk(3, dim=-1))
    if llama:
        q, k = rotary(q), rotary(k)
    attended = F.scaled_dot_product_attention(q, k, v, is_causal=causal)
    x = x + dense(weights["out"], attended.transpose(1, 2).flatten(2))
    h = norm(weights["mlp_norm"], x)
    up = dense(weights["up"], h)
    h = F.silu(dense(weights["gate"], h)) * up if llama else F.gelu(up, approximate="tanh")
    return x + dense(weights["down"], h)


def decoder(model: Decoder, weights: Weights, stats: Weights, tokens: Tensor) -> Tensor:
    x = F.embedding(tokens, weights["tokens"]["embedding"])
    if not model.llama:
        x = x + weights["positions"]["embedding"]
    for layer in range(model.layers):
        x = block(weights[f"Block_{layer}"], x, model.heads, causal=True, llama=model.llama)
    return F.linear(norm(weights["norm"], x), weights["tokens"]["embedding"])


def vit(model: ViT, weights: Weights, stats: Weights, images: Tensor) -> Tensor:
    x = F.conv2d(images, weights["patches"]["kernel"], weights["patches"]["bias"], stride=16)
    x = x.flatten(2).transpose(1, 2) + weights["positions"]
    for layer in range(model.layers):
        x = block(weights[f"Block_{layer}"], x, model.heads, causal=False, llama=False)
    return dense(weights["head"], norm(weights["norm"], x).mean(dim=1))


def resnet(model: ResNet, weights: Weights, stats: Weights, images: Tensor) -> Tensor:
    def conv_norm(name: str, x: Tensor, stride: int = 1) -> Tensor:
        kernel, affine, running = weights[name]["kernel"], weights[name]["norm"], stats[name]["norm"]
        x = F.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        return F.batch_norm(
            x, running["mean"], running["var"], affine["scale"], affine["bias"], model.train, momentum=0.01
        )

    x = F.max_pool2d(F.relu(conv_norm("stem", images, 2)), 3, stride=2, padding=1)
    for stage, blocks in enumerate(model.stages):
        for index in range(blocks):
            stride, name = 2 if stage and not index else 1, f"block{stage}_{index}"
            y = F.relu(conv_norm(f"{name}_reduce", x))
            y = conv_norm(f"{name}_expand", F.relu(conv_norm(f"{name}_spatial", y, stride)))
            x = F.relu(y + (x if index else conv_norm(f"{name}_shortcut", x, stride)))
    return dense(weights["head"], x.mean(dim=(2, 3)))


FORWARD = {Decoder: decoder, ViT: vit, ResNet: resnet}
