"""Trains a Flax linen CNN on scikit-learn's handwritten digits, in float32 and with ampjax."""

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from ampjax import amp_jit

STEPS, BATCH = 300, 64


class CNN(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Conv(16, (3, 3))(x))
        x = nn.relu(nn.Conv(32, (3, 3), strides=2)(x))
        x = nn.relu(nn.Dense(64)(x.reshape(len(x), -1)))
        return nn.Dense(10)(x)


def train_step(state, images, labels):
    def loss_fn(params):
        logits = state.apply_fn(params, images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    loss, grads = jax.value_and_grad(loss_fn)(state.params)
    return state.apply_gradients(grads=grads), loss


def train(jit):
    """Returns the last loss and the test accuracy. `jit` is the only thing that differs between runs."""
    images, labels = load_digits(return_X_y=True)
    images = images.reshape(-1, 8, 8, 1).astype(np.float32) / 16
    images, test_images, labels, test_labels = train_test_split(images, labels, random_state=0)

    model = CNN()
    params = model.init(jax.random.key(0), images[:1])
    optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, STEPS))
    state = TrainState.create(apply_fn=model.apply, params=params, tx=optimizer)

    step = jit(train_step)
    for batch in np.random.default_rng(0).integers(len(images), size=(STEPS, BATCH)):
        state, loss = step(state, images[batch], labels[batch])

    predictions = jit(model.apply)(state.params, test_images).argmax(axis=-1)
    return float(loss), float(np.mean(predictions == test_labels))


if __name__ == "__main__":
    for name, jit in {"float32": jax.jit, "O1": amp_jit(level="O1"), "O2": amp_jit(level="O2")}.items():
        loss, accuracy = train(jit)
        print(f"{name:8} loss {loss:.4f}  test accuracy {accuracy:.1%}")
