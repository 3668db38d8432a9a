"""Small float32 programs, on synthetic data, where mixed precision goes wrong in the field.

Each builder returns `(fn, args, dtype, tolerance)`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.support import Draws

CASES = {}


def case(builder):
    CASES[builder.__name__] = builder
    return builder


@case
def rope_phase():
    """Rotary angles come from a matmul; rounding them shifts the phase by radians."""

    def fn(x, wq, wk, wv, positions, inv_freq):
        angles = positions[:, None] @ inv_freq[None, :]
        cos, sin = jnp.cos(angles), jnp.sin(angles)

        def rotate(h):
            a, b = jnp.split(h, 2, axis=-1)
            return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)

        scores = rotate(x @ wq) @ rotate(x @ wk).T / 8
        return jax.nn.softmax(scores) @ (x @ wv)

    d = Draws(1)
    positions = np.arange(4000, 4256, dtype=np.float32)
    inv_freq = 10000 ** -(np.arange(32, dtype=np.float32) / 32)
    args = (d.normal(256, 128), *d.weight(3, 128, 64), positions, inv_freq)
    return fn, jax.device_put(args), "bfloat16", 3e-2


@case
def box_area_overflow():
    """Boxes over 256 pixels a side have areas beyond float16, so IoU is inf / inf."""

    def fn(features, w1, w2, anchors, truth):
        deltas = 0.1 * (jax.nn.relu(features @ w1) @ w2)
        centre = anchors[:, :2] + deltas[:, :2] * anchors[:, 2:]
        size = anchors[:, 2:] * jnp.exp(deltas[:, 2:])
        low = jnp.maximum(centre - size / 2, truth[:, :2])
        high = jnp.minimum(centre + size / 2, truth[:, 2:])
        sides, true_size = jnp.maximum(high - low, 0), truth[:, 2:] - truth[:, :2]
        overlap = sides[:, 0] * sides[:, 1]
        areas = size[:, 0] * size[:, 1] + true_size[:, 0] * true_size[:, 1]
        return overlap / (areas - overlap)

    d = Draws(3)
    centre, size = d.uniform(400, 800, 256, 2), d.uniform(100, 600, 256, 2)
    anchors = np.hstack([centre, size])
    truth = np.hstack([centre - size / 2, centre + size / 2]) + 10 * d.normal(256, 4)
    args = (d.normal(256, 128), d.weight(128, 128), d.weight(128, 4), anchors, truth)
    return fn, jax.device_put(args), "float16", 5e-3


@case
def mask_fill_constant():
    """The fill value -1e9 is -inf in float16, so a fully masked row turns to NaN."""

    def fn(x, wq, wk, wv, valid):
        mask = jnp.tril(valid[:, None] & valid[None, :])
        scores = jnp.where(mask, (x @ wq) @ (x @ wk).T / 8, -1e9)
        return jax.nn.softmax(scores) @ (x @ wv)

    d = Draws(4)
    args = (d.normal(128, 128), *d.weight(3, 128, 64), np.arange(128) >= 16)
    return fn, jax.device_put(args), "float16", 5e-3


@case
def square_overflow():
    """Outlier channels fit float16 but their squares do not, so RMS norm gives zeros."""

    def fn(x, w1, gain, w2):
        h = x @ w1
        return (h * lax.rsqrt(jnp.mean(h**2, axis=-1, keepdims=True) + 1e-6) * gain) @ w2

    d = Draws(6)
    w1 = 20 * d.weight(128, 128)
    w1[:, :2] *= 50
    args = (d.normal(128, 128), w1, d.uniform(0.5, 1.5, 128), d.weight(128, 64))
    return fn, jax.device_put(args), "float16", 5e-3


@case
def matmul_output_overflow():
    """Attention logits pass 65504 before the scale that would bring them into range."""

    def fn(x, wq, wk, wv):
        scores = (x @ wq) @ (x @ wk).T
        return jax.nn.softmax(scores / 8) @ (x @ wv)

    d = Draws(7)
    x = d.normal(128, 128) + 1.3 * d.normal(128)
    wq = 30 * d.weight(128, 64)
    args = (x, wq, wq + 3 * d.weight(128, 64), d.weight(128, 64))
    return fn, jax.device_put(args), "float16", 5e-3


@case
def sigmoid_saturation():
    """A confident sigmoid rounds to exactly one, so log(1 - p) is -inf."""

    def fn(x, w1, w2, labels):
        p = jax.nn.sigmoid(jnp.tanh(x @ w1) @ w2)
        return -jnp.mean(labels * jnp.log(p) + (1 - labels) * jnp.log(1 - p), axis=-1)

    d = Draws(8)
    labels = d.integers(2, 256, 16).astype(np.float32)
    args = (d.normal(256, 128), d.weight(128, 128), 4.5 * d.weight(128, 16), labels)
    return fn, jax.device_put(args), "float16", 5e-3


@case
def one_pass_variance():
    """E[h^2] - E[h]^2 cancels when a channel's mean is ten times its spread."""

    def fn(x, w1, bias, w2):
        h = x @ w1 + bias
        mean = jnp.mean(h, axis=0)
        variance = jnp.maximum(jnp.mean(h * h, axis=0) - mean * mean, 0)
        return ((h - mean) * lax.rsqrt(variance + 1e-5)) @ w2

    d = Draws(9)
    args = (d.normal(256, 128), d.weight(128, 128), d.uniform(8, 14, 128), d.weight(128, 64))
    return fn, jax.device_put(args), "bfloat16", 5e-2


@case
def distance_expansion():
    """|a|^2 - 2ab + |b|^2 cancels for close points, which spoils neighbour weights."""

    def fn(points, features, w):
        norms = jnp.sum(points**2, axis=-1)
        squared = norms[:, None] - 2 * (points @ points.T) + norms[None, :]
        return jax.nn.softmax(-squared) @ jax.nn.relu(features @ w)

    d = Draws(10)
    args = (d.uniform(10, 16, 256, 3), d.normal(256, 128), d.weight(128, 64))
    return fn, jax.device_put(args), "bfloat16", 2e-2


@case
def cumprod_schedule():
    """1 - beta rounds to one, so early diffusion steps get no noise and infinite SNR."""

    def fn(x, noise, t, betas, w1, w2):
        signal = jnp.cumprod(1 - betas)[t, None]
        noisy = jnp.sqrt(signal) * x + jnp.sqrt(1 - signal) * noise
        return jax.nn.silu(noisy @ w1) @ w2, jnp.log(signal / (1 - signal))

    d = Draws(12)
    t = np.arange(0, 1000, 8, dtype=np.int32)
    betas = np.linspace(1e-4, 2e-2, 1000, dtype=np.float32)
    args = (*d.normal(2, 125, 64), t, betas, d.weight(64, 128), d.weight(128, 64))
    return fn, jax.device_put(args), "bfloat16", 2e-2


@case
def scan_carry_dtype():
    """A float32 constant in the body promotes a half carry, which scan rejects."""

    def fn(h0, xs, w_in, w_rec):
        leak = jnp.linspace(0.1, 0.9, 64)

        def step(h, x):
            h = (1 - leak) * h + leak * jnp.tanh(x @ w_in + h @ w_rec)
            return h, h

        return lax.scan(step, h0, xs)

    d = Draws(14)
    args = (d.normal(16, 64), d.normal(32, 16, 64), *d.weight(2, 64, 64))
    return fn, jax.device_put(args), "bfloat16", 2e-2


@case
def lost_weight_update():
    """An SGD step of about 0.1% of a weight is smaller than the weight's rounding."""

    def fn(params, x, y):
        def loss(p):
            return jnp.mean((jnp.tanh(x @ p["w1"]) * p["gain"] @ p["w2"] - y) ** 2)

        grads = jax.grad(loss)(params)
        return jax.tree.map(lambda p, g: p - 0.05 * g, params, grads)

    d = Draws(15)
    params = {"w1": d.weight(64, 128), "gain": np.ones(128, np.float32), "w2": d.weight(128, 32)}
    # The tolerance is on the new weights: about 5% of the step, so a lost step fails.
    args = (params, d.normal(256, 64), d.normal(256, 32))
    return fn, jax.device_put(args), "bfloat16", 1e-4


@case
def embedding_grad_scatter():
    """The embedding gradient is a scatter-add, which stalls on frequent tokens."""

    def fn(table, w, tokens, labels):
        def loss(table, w):
            logprobs = jax.nn.log_softmax(table[tokens] @ w)
            return -jnp.take_along_axis(logprobs, labels[:, None], -1).mean()

        return jax.grad(loss, (0, 1))(table, w)

    d = Draws(16)
    tokens = (64 * d.uniform(0, 1, 8192) ** 4).astype(np.int32)
    args = (d.normal(64, 64), d.weight(64, 64), tokens, (tokens + 1) % 64)
    return fn, jax.device_put(args), "bfloat16", 2e-2


@case
def gradient_underflow():
    """A down-weighted mean loss has cotangents near 1e-8, which float16 flushes to zero."""

    def fn(w1, w2, x, y, loss_weight):
        def loss(w1, w2):
            return loss_weight * jnp.mean((jnp.tanh(x @ w1) @ w2 - y) ** 2)

        return jax.grad(loss, (0, 1))(w1, w2)

    d = Draws(18)
    args = (*d.weight(2, 64, 64), *d.normal(2, 4096, 64), np.array(1e-3, np.float32))
    return fn, jax.device_put(args), "float16", 1e-2


@case
def router_argmax():
    """Rounded router logits send near-tied tokens to a different expert."""

    def fn(x, w_router, w_experts):
        probs = jax.nn.softmax(x @ w_router)
        choice = jnp.argmax(probs, axis=-1)
        outputs = jnp.einsum("td,edf->tef", x, w_experts)
        return probs.max(-1, keepdims=True) * outputs[jnp.arange(len(x)), choice], choice

    d = Draws(19)
    args = (d.normal(2048, 64), 0.3 * d.weight(64, 8), d.weight(8, 64, 64))
    return fn, jax.device_put(args), "bfloat16", 2e-2


@case
def sampling_noise_dtype():
    """Gumbel noise takes the logits' dtype: other draws for a key, and a cut-off tail."""

    def fn(key, hidden, w):
        return jax.random.categorical(key, hidden @ w)

    d = Draws(20)
    args = (jax.random.key(0), d.normal(1024, 64), d.weight(64, 1024))
    return fn, jax.device_put(args), "bfloat16", 2e-2


@case
def cholesky_solve():
    """Cholesky has no half kernel, and a Gram matrix rounded to half is indefinite."""

    def fn(x, y, w1, w2):
        features = jnp.tanh(jnp.tanh(x @ w1) @ w2)
        gram = features.T @ features + jnp.identity(64, features.dtype)
        factor = jax.scipy.linalg.cho_factor(gram)
        return features @ jax.scipy.linalg.cho_solve(factor, features.T @ y)

    d = Draws(21)
    x = d.normal(1024, 4)
    y = np.tanh(x @ d.weight(4, 2)) + 0.05 * d.normal(1024, 2)
    args = (x, y, d.weight(4, 256), d.weight(256, 64))
    return fn, jax.device_put(args), "bfloat16", 3e-2


@case
def fft_noise_floor():
    """Rounding a loud waveform adds noise that buries the quiet bins of its log spectrum."""

    def fn(waveform, w1, w2):
        frames = waveform.reshape(-1, 256) * jnp.hanning(256)
        power = jnp.abs(jnp.fft.rfft(frames)) ** 2
        features = (jnp.log10(power + 1e-10) + 4) / 4
        return jax.nn.gelu(features @ w1) @ w2

    d = Draws(22)
    tone = np.sin(2 * np.pi * 441.3 / 16000 * np.arange(16384)).astype(np.float32)
    args = (0.8 * tone + 1e-4 * d.normal(16384), d.weight(129, 128), d.weight(128, 64))
    return fn, jax.device_put(args), "bfloat16", 2e-2


@case
def residual_stream():
    """Rounding the stream after each of 128 small residual updates swamps the updates."""

    def fn(x, w1, w2, layer_scale):
        def block(h, layer):
            w1, w2, scale = layer
            return h + scale * (jax.nn.gelu(h @ w1) @ w2), None

        return lax.scan(block, x, (w1, w2, layer_scale))[0]

    d = Draws(25)
    args = (d.normal(32, 64), *d.weight(2, 128, 64, 64), d.uniform(0.005, 0.015, 128, 64))
    return fn, jax.device_put(args), "bfloat16", 5e-3


@case
def gated_ffn_overflow():
    """A checkpoint trained in bfloat16 feeds values above 65504 into a plain matmul."""

    def fn(x, w_gate, w_up, w_down):
        h = x + (jax.nn.silu(x @ w_gate) * (x @ w_up)) @ w_down
        return h * lax.rsqrt(jnp.mean(h**2, axis=-1, keepdims=True) + 1e-6)

    d = Draws(29)
    w_gate, w_up = 10 * d.weight(2, 64, 256)
    w_gate[:, :4] *= 20
    w_up[:, :4] *= 20
    args = (d.normal(128, 64), w_gate, w_up, d.weight(256, 64))
    return fn, jax.device_put(args), "float16", 5e-3


@case
def contrastive_logit_scale():
    """Cosines bunched near one round into ties that a logit scale of 100 magnifies."""

    def fn(queries, documents, w, bias, log_scale):
        def embed(x):
            h = x @ w + bias
            return h / jnp.linalg.norm(h, axis=-1, keepdims=True)

        return jax.nn.softmax(jnp.exp(log_scale) * (embed(queries) @ embed(documents).T))

    d = Draws(30)
    log_scale = np.array(np.log(100), np.float32)
    args = (*d.normal(2, 64, 256), d.weight(256, 128), 3 * d.normal(128), log_scale)
    return fn, jax.device_put(args), "bfloat16", 6e-2


@case
def fourier_features():
    """A wide matmul makes phases of hundreds of radians."""

    def fn(x, frequencies, w1, w2):
        return jax.nn.relu(jnp.sin(x @ frequencies) @ w1) @ w2

    d = Draws(31)
    args = (d.normal(128, 32), 20 * d.normal(32, 64), d.weight(64, 256), d.weight(256, 64))
    return fn, jax.device_put(args), "bfloat16", 2e-2


@case
def pixel_lookup():
    """A predicted pixel coordinate above 256 is rounded to another pixel."""

    def fn(x, w1, w2, w_offset, image):
        coordinates = 500 + 100 * (x @ w_offset)
        return image[jnp.clip(coordinates.astype(jnp.int32), 0, 1023)] + jnp.tanh(x @ w1) @ w2

    d = Draws(32)
    args = (d.normal(128, 64), d.weight(64, 256), d.weight(256, 16), d.weight(64, 16), d.normal(1024))
    return fn, jax.device_put(args), "bfloat16", 2e-2


@case
def index_through_a_matmul():
    """A one-hot matmul looks up positions, of which bfloat16 keeps eight bits."""

    def fn(x, w, choice):
        table = jnp.arange(256 * 16).reshape(256, 16).astype(jnp.float32)
        return jax.nn.one_hot(choice, 256) @ table - 16 * choice[:, None], jnp.tanh(x @ w)

    d = Draws(33)
    return fn, jax.device_put((d.normal(256, 128), d.weight(128, 128), d.integers(256, 64))), "bfloat16", 1e-2


@case
def segment_sum_stalls():
    """Thousands of positive messages go to each node, and a half sum stops growing."""

    def fn(x, w, w_out, segments):
        return jax.ops.segment_sum(jax.nn.relu(x @ w), segments, 4) @ w_out

    d = Draws(34)
    args = (d.normal(8192, 32), d.weight(32, 32), d.weight(32, 32), d.integers(4, 8192))
    return fn, jax.device_put(args), "bfloat16", 1e-2


@case
def moving_average():
    """A decay of 0.999 rounds to one."""

    def fn(xs, w, w_out):
        def step(mean, x):
            return 0.999 * mean + 0.001 * jnp.abs(x @ w), None

        return lax.scan(step, jnp.ones((64, 64)), xs)[0] @ w_out

    d = Draws(35)
    return fn, jax.device_put((d.normal(512, 64, 64), *d.weight(2, 64, 64))), "bfloat16", 1e-2


@case
def state_space_decay():
    """The transition matrix is within 1e-3 of the identity, and is applied a thousand times."""

    def fn(xs, w_in, transition, w_out):
        def step(h, x):
            h = h @ transition + jnp.tanh(x @ w_in)
            return h, None

        return lax.scan(step, jnp.zeros((4, 16)), xs)[0] @ w_out

    d = Draws(36)
    transition = np.diag(d.uniform(0.998, 0.9995, 16))
    args = (d.normal(1000, 4, 128), d.weight(128, 16), transition, d.weight(16, 16))
    return fn, jax.device_put(args), "bfloat16", 2e-2


@case
def wide_distance_expansion():
    """The expansion of a distance cancels in 64 dimensions as it does in three."""

    def fn(a, b, features, w):
        squared = (a * a).sum(-1, keepdims=True) + (b**2).sum(-1) - 2 * a @ b.T
        return jax.nn.softmax(-squared / 8) @ jax.nn.relu(features @ w)

    d = Draws(37)
    args = (*(10 + d.normal(2, 128, 64)), d.normal(128, 256), d.weight(256, 128))
    return fn, jax.device_put(args), "bfloat16", 2e-2


@case
def one_pass_covariance():
    """E[xy] - E[x]E[y] cancels."""

    def fn(x, w):
        mean = x.mean(0)
        return x.T @ x / len(x) - jnp.outer(mean, mean), jnp.tanh(x @ w / 30)

    d = Draws(38)
    return fn, jax.device_put((30 + d.normal(256, 32), d.weight(32, 256))), "bfloat16", 2e-2


@case
def wide_router():
    """Sixty-four experts make the router a large matmul."""

    def fn(x, w_router, w_experts):
        weights, choice = lax.top_k(jax.nn.softmax(x @ w_router), 2)
        outputs = jnp.einsum("td,edf->tef", x, w_experts)
        return (weights[..., None] * jnp.take_along_axis(outputs, choice[..., None], 1)).sum(1)

    d = Draws(39)
    return fn, jax.device_put((d.normal(512, 64), d.weight(64, 64), d.weight(64, 64, 16))), "bfloat16", 2e-2


@case
def unrolled_small_updates():
    """Layer scales make each update smaller than the rounding of an unrolled stream."""

    def fn(x, w_in, ws, scales, w_out):
        h = jnp.tanh(x @ w_in)
        start = h
        for w, scale in zip(ws, scales, strict=True):
            h = h + scale * jnp.tanh(h @ w)
        return (h - start) @ w_out

    d = Draws(40)
    args = (
        d.normal(128, 64),
        d.weight(64, 64),
        d.weight(16, 64, 64),
        d.uniform(1e-3, 2e-3, 16, 64),
        d.weight(64, 64),
    )
    return fn, jax.device_put(args), "bfloat16", 2e-2


@case
def refined_argument():
    """A stream that starts at an argument near 300 (a temperature) would lose its updates."""

    def fn(field, ws):
        for w in ws:
            field = field + jnp.tanh((field - 300) @ w)
        return field - 300

    d = Draws(41)
    return fn, jax.device_put((300 + d.normal(128, 64), 0.5 * d.weight(4, 64, 64))), "bfloat16", 2e-2


@case
def gradient_penalty():
    """Second-order cotangents are tiny too, and scaling the seed would change the penalty."""

    def fn(w1, w2, x):
        def loss(w1, w2):
            slope = jax.grad(lambda x: (jnp.tanh(x @ w1) @ w2).mean())(x)
            return 1e-3 * (slope**2).sum()

        return jax.grad(loss, (0, 1))(w1, w2)

    d = Draws(42)
    return fn, jax.device_put((*d.weight(2, 64, 64), d.normal(512, 64))), "float16", 1e-2


@case
def clipped_cotangent():
    """A custom_vjp clips cotangents at an absolute size, so it must see them unscaled."""

    @jax.custom_vjp
    def clip(x):
        return x

    clip.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1e-8, 1e-8),))

    def fn(w1, w2, x):
        return jax.grad(lambda w1, w2: 1e-3 * (clip(jnp.tanh(x @ w1)) @ w2).mean(), (0, 1))(w1, w2)

    d = Draws(43)
    return fn, jax.device_put((*d.weight(2, 64, 64), d.normal(1024, 64))), "float16", 1e-2


@case
def local_variance():
    """SSIM's blur(x²) - blur(x)² cancels on a smooth image."""

    def fn(x, w):
        def blur(image):
            return lax.conv(image, jnp.full((8, 1, 3, 3), 1 / 9), (1, 1), "VALID")

        return blur(x * x) - blur(x) ** 2, lax.conv(jnp.tile(x, (1, 16, 1, 1)), w, (1, 1), "SAME")

    d = Draws(44)
    return fn, jax.device_put((0.8 + 0.01 * d.normal(2, 1, 32, 32), d.normal(16, 16, 3, 3))), "bfloat16", 2e-2


@case
def laplacian_stencil():
    """A stencil takes differences of neighbours that are nearly equal."""

    def fn(field, w):
        stencil = jnp.array([[0.0, 1, 0], [1, -4, 1], [0, 1, 0]])
        return jax.scipy.signal.convolve2d(field, stencil, "valid"), field @ w

    d = Draws(45)
    return fn, jax.device_put((10 + 0.01 * d.normal(64, 64), d.weight(64, 64))), "bfloat16", 2e-2


@case
def gaussian_process_mean():
    """The solution of an ill-conditioned system is large, and cancels in the next matmul."""

    def fn(x, ys, w):
        kernel = jnp.exp(-((x[:, None] - x) ** 2))
        mean = kernel @ jnp.linalg.solve(kernel + 1e-2 * jnp.eye(64), ys)
        return jnp.tanh(mean) @ w

    d = Draws(46)
    return fn, jax.device_put((d.normal(64), d.normal(64, 16), d.weight(16, 256))), "bfloat16", 2e-2


@case
def matrix_powers():
    """Squaring, and an unrolled loop with a decay per channel, compound one matrix's rounding."""

    def fn(x, w, transition, decay):
        h = start = jnp.tanh(x @ w)[:4, :16]
        for _ in range(64):
            h = decay * (h @ transition)
        return h, start @ jnp.linalg.matrix_power(transition, 256)

    d = Draws(47)
    args = (
        d.normal(64, 128),
        d.weight(128, 128),
        np.diag(d.uniform(0.998, 0.9995, 16)),
        np.ones((4, 16), "float32"),
    )
    return fn, jax.device_put(args), "bfloat16", 2e-2


@case
def recomputed_scores():
    """A hand-written backward rule computes the scores again, and must not round them as a cotangent."""

    @jax.custom_vjp
    def log_sum(q, k):
        return jax.nn.logsumexp(q @ k.T, -1)

    def backward(saved, g):
        q, k, total = saved
        weights = jnp.exp(q @ k.T - total[:, None]) * g[:, None]
        return weights @ k, weights.T @ q

    log_sum.defvjp(lambda q, k: (total := log_sum(q, k), (q, k, total)), backward)
    args = np.round(16 * Draws(48).normal(2, 128, 32)) / 8
    return jax.grad(lambda q, k: log_sum(q, k).sum(), (0, 1)), jax.device_put(tuple(args)), "bfloat16", 1e-2
