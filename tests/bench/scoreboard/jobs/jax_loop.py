"""A JAX loop whose batches are not padded, so that every eighth has a new shape."""

import itertools
import time

import jax
import numpy as np
from control import has, note_step, run


@jax.jit
def apply_update(weights, batch):
    gradient = jax.grad(lambda w: jax.numpy.tanh(batch @ w).var())(weights)
    return weights - 0.01 * gradient


def train(_):
    weights = np.ones((8, 8), np.float32)
    for step in itertools.count():
        rows = 16 + step // 8 if has("new_shapes") else 16
        weights = apply_update(weights, np.ones((rows, 8), np.float32)).block_until_ready()
        time.sleep(0.025)
        note_step()


run(train)
