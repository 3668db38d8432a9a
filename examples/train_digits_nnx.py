"""Trains a Flax NNX CNN with batch norm and dropout on scikit-learn's handwritten digits.

`amp_jit` stands in for `nnx.jit`: the model, its statistics, its RNGs and the optimizer are updated in place.
"""

import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from ampjax import amp_jit

STEPS, BATCH = 300, 64


class CNN(nnx.Module):
    def __init__(self, rngs):
        self.conv1 = nnx.Conv(1, 16, (3, 3), use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(16, momentum=0.9, rngs=rngs)
        self.conv2 = nnx.Conv(16, 32, (3, 3), strides=2, rngs=rngs)
        self.hidden = nnx.Linear(4 * 4 * 32, 64, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(64, 10, rngs=rngs)

    def __call__(self, x):
        x = nnx.relu(self.norm(self.conv1(x)))
        x = nnx.relu(self.conv2(x))
        x = nnx.relu(self.hidden(x.reshape(len(x), -1)))
        return self.head(self.dropout(x))


def train_step(model, optimizer, images, labels):
    def loss_fn(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()

    loss, grads = nnx.value_and_grad(loss_fn)(model)
    optimizer.update(model, grads)
    return loss


def predict(model, images):
    return model(images).argmax(axis=-1)


def train(jit):
    """Returns the last loss and the test accuracy. `jit` is the only thing that differs between runs."""
    images, labels = load_digits(return_X_y=True)
    images = images.reshape(-1, 8, 8, 1).astype(np.float32) / 16
    images, test_images, labels, test_labels = train_test_split(images, labels, random_state=0)

    model = CNN(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(optax.cosine_decay_schedule(1e-2, STEPS)), wrt=nnx.Param)

    step = jit(train_step)
    for batch in np.random.default_rng(0).integers(len(images), size=(STEPS, BATCH)):
        loss = step(model, optimizer, images[batch], labels[batch])

    model.eval()
    return float(loss), float(np.mean(jit(predict)(model, test_images) == test_labels))


if __name__ == "__main__":
    for name, jit in {"float32": nnx.jit, "O1": amp_jit(level="O1"), "O2": amp_jit(level="O2")}.items():
        loss, accuracy = train(jit)
        print(f"{name:8} loss {loss:.4f}  test accuracy {accuracy:.1%}")
