"""Trains a small denoiser on noisy sine waves, in bfloat16 and then in three kinds of fp8.

  python -m examples.train

It fails unless every run halves the error of their input.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxconv
from examples import console
from jaxconv.nnx import Conv, ConvTranspose, RMSNorm

FP8 = "float8_e4m3fn"
RUNS = {
    "bfloat16": jaxconv.Numerics(),
    # Results are fp8 values stored in bfloat16, so that their gradients are not rounded to fp8.
    "fp8": jaxconv.Numerics(operands=FP8, round_result=FP8, rounding="stochastic", saturate=True),
    "scaled fp8": jaxconv.Numerics.preset("fp8"),  # e4m3 operands, and e5m2 cotangents.
    "MXFP8": jaxconv.Numerics(operands="mxfp8", cotangents="mxfp8"),
}
STEPS, BATCH, LENGTH, WIDTH, NOISE = 300, 16, 64, 16, 0.5


class Denoiser(nnx.Module):
    """A three-layer network. Its parameters are float32, so that small updates are not lost."""

    def __init__(self, numerics, rngs):
        options = {"dtype": jnp.bfloat16, "numerics": numerics, "rngs": rngs}
        norm = RMSNorm(WIDTH, rngs=rngs)
        self.down = Conv(1, WIDTH, 8, strides=2, activation="silu", **options)
        self.middle = Conv(WIDTH, WIDTH, 9, norm=norm, activation="silu", **options)
        self.up = ConvTranspose(WIDTH, 1, 4, strides=2, **options)

    def __call__(self, x):
        x = self.down(x)
        return self.up(self.middle(x, residual=x))


def waves(rng):
    """Returns a batch of noisy waves, and the clean ones."""
    frequency = rng.uniform(0.1, 0.4, (BATCH, 1, 1))
    phase = rng.uniform(0, 2 * np.pi, (BATCH, 1, 1))
    clean = np.sin(frequency * np.arange(LENGTH)[:, None] + phase)
    return np.float32(clean + rng.normal(0, NOISE, clean.shape)), np.float32(clean)


@nnx.jit
def step(model, optimizer, noisy, clean):
    loss, gradients = nnx.value_and_grad(lambda model: jnp.mean((model(noisy) - clean) ** 2))(model)
    optimizer.update(model, gradients)
    return loss


def train(numerics, steps=STEPS):
    """Returns the trained model, and the loss at each step."""
    # With a stream of its own for rounding, all runs start from the same parameters.
    model = Denoiser(numerics, nnx.Rngs(params=0, rounding=1))
    optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
    rng = np.random.default_rng(0)
    counted = console.progress(range(steps), unit="step", leave=False)
    losses = [step(model, optimizer, *waves(rng)) for _ in counted]
    return model, np.array(jax.device_get(losses))


def main(argv=None):
    console.Parser(description=__doc__).parse(argv)
    print(f"The input's mean squared error is {NOISE**2}.")
    last_losses = []
    for name, numerics in RUNS.items():
        _, losses = train(numerics)
        means = losses.reshape(6, -1).mean(axis=1)
        shown = " ".join(f"{each:.3f}" for each in means)
        print(f"{name:>10}: {losses[0]:.3f} at first, then by {STEPS // 6} steps {shown}")
        last_losses.append(means[-1])
    return 0 if all(each < NOISE**2 / 2 for each in last_losses) else 1


if __name__ == "__main__":
    sys.exit(main())
