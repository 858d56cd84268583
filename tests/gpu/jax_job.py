"""A JAX job that knows nothing of planetrace. It answers each line of stdin with `ok`."""

import math
import sys
import tempfile
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import xspace_reader


def loss_of(weights, inputs):
    predictions = jax.nn.relu(inputs @ weights[0]) @ weights[1]
    return jnp.mean((predictions - inputs.sum(1, keepdims=True)) ** 2)


@jax.jit
def step(weights, inputs):
    loss, gradients = jax.value_and_grad(loss_of)(weights, inputs)
    return [w - 1e-4 * g for w, g in zip(weights, gradients, strict=True)], loss


class Trainer:
    def __init__(self, scratch: Path) -> None:
        self.random = np.random.default_rng(0)
        shapes = [(512, 1024), (1024, 1)]
        self.weights = [self.random.normal(0, 0.02, shape).astype("f") for shape in shapes]
        self.scratch = scratch
        self.profile = scratch

    def init(self) -> None:
        self.train("3")

    def train(self, steps: str) -> None:
        for _ in range(int(steps)):
            self.weights, loss = step(self.weights, self.random.normal(size=(256, 512)).astype("f"))
            if not math.isfinite(float(loss)):
                raise ValueError("the loss is not finite")

    def enable_pgle(self) -> None:
        warnings.filterwarnings("error", "PGLE collected an empty trace")
        jax.config.update("jax_enable_pgle", True)
        jax.clear_caches()

    def profiler_start(self) -> None:
        self.profile = Path(tempfile.mkdtemp(dir=self.scratch))
        jax.profiler.start_trace(self.profile)

    def profiler_stop(self) -> None:
        jax.profiler.stop_trace()

    def profiler_count(self) -> int:
        """The device events that have their op's name."""
        (path,) = self.profile.rglob("*.xplane.pb")
        # JAX 0.11 gives a plane a stat with no name, which the reader would refuse.
        events = xspace_reader.load(path, plane_stats=False).events(None, "/device:GPU:")
        return sum("hlo_op" in event.stats for event in events)


def main() -> None:
    if jax.default_backend() != "gpu":
        print("skip JAX sees no GPU", flush=True)
        return
    with tempfile.TemporaryDirectory() as scratch:
        trainer = Trainer(Path(scratch))
        for line in sys.stdin:
            command, *arguments = line.split()
            result = getattr(trainer, command.replace("-", "_"))(*arguments)
            print("ok" if result is None else f"ok {result}", flush=True)


if __name__ == "__main__":
    main()
