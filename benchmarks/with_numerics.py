"""Times unchanged Flax networks under `with_numerics`, beside `lax`: running, and compiling.

python -m benchmarks.with_numerics
"""

import functools
import itertools
import multiprocessing
import statistics
import time

import jax
import jax.numpy as jnp
from flax import nnx

import jaxconv

ROUNDS = 5
WAYS = {
    "lax": lambda f: f,
    "jaxconv": jaxconv.with_numerics,
    "Winograd": lambda f: jaxconv.with_numerics(f, jaxconv.Numerics(accumulate="winograd")),
}
# The channels after each of 50 layers.
DEEP = {
    "1 width": [64] * 50,
    "5 widths": [32 * (1 + layer // 10) for layer in range(50)],
    "50 widths": [32 + 2 * layer for layer in range(50)],
}


class Block(nnx.Module):
    def __init__(self, width, rngs):
        self.norms = nnx.List(nnx.RMSNorm(width, rngs=rngs) for _ in range(2))
        self.convs = nnx.List(nnx.Conv(width, width, (3, 3, 3), rngs=rngs) for _ in range(2))

    def __call__(self, x):
        y = x
        for norm, conv in zip(self.norms, self.convs, strict=True):
            y = conv(nnx.silu(norm(y)))
        return x + y


def autoencoder(rngs):
    """Returns a small video autoencoder.

    It upsamples by repeating, because a transposed convolution would take half of `lax`'s time.
    """
    return nnx.Sequential(
        nnx.Conv(3, 64, (3, 3, 3), rngs=rngs),
        Block(64, rngs),
        nnx.Conv(64, 128, (3, 3, 3), (1, 2, 2), rngs=rngs),
        Block(128, rngs),
        Block(128, rngs),
        lambda x: x.repeat(2, 2).repeat(2, 3),
        nnx.Conv(128, 64, (1, 3, 3), rngs=rngs),
        Block(64, rngs),
        nnx.Conv(64, 3, (3, 3, 3), rngs=rngs),
    )


def deep(widths, rngs):
    convs = (nnx.Conv(a, b, (3, 3, 3), rngs=rngs) for a, b in itertools.pairwise([3, *widths]))
    return nnx.Sequential(*(each for conv in convs for each in (conv, nnx.silu)))


def jitted(way, with_gradient):
    forward = WAYS[way](lambda model, x: model(x))
    gradient = jax.grad(lambda model, x: (forward(model, x) ** 2).mean())
    return jax.jit(gradient if with_gradient else forward)


def seconds(function):
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start


def running(with_gradient):
    model, x = autoencoder(nnx.Rngs(0)), jax.random.normal(jax.random.key(0), (1, 8, 64, 64, 3))
    calls = {way: functools.partial(jitted(way, with_gradient), model, x) for way in WAYS}
    results = {way: jax.tree.leaves(call()) for way, call in calls.items()}
    turns = [{way: seconds(call) for way, call in calls.items()} for _ in range(ROUNDS)]
    medians = {way: statistics.median(turn[way] for turn in turns) for way in WAYS}
    for way, median in medians.items():
        pairs = zip(results[way], results["lax"], strict=True)
        error = max(jnp.abs(a - b).max() / jnp.abs(b).max() for a, b in pairs)
        print(f"  {way}: {median:.3f} s, {medians['lax'] / median:.2f}x lax, within {error:.0e}")


def compiling(name, way, with_gradient):
    model = nnx.eval_shape(lambda: deep(DEEP[name], nnx.Rngs(0)))
    x = jax.ShapeDtypeStruct((1, 4, 16, 16, 3), "float32")
    jax.jit(jnp.sin)(1.0)  # Starts XLA.
    return seconds(lambda: jitted(way, with_gradient).lower(model, x).compile())


def main():
    for with_gradient in (False, True):
        print("With gradients" if with_gradient else "Forward")
        running(with_gradient)
        for name in DEEP:
            # A new process for each, so that nothing is cached.
            with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
                jobs = [(name, way, with_gradient) for way in ("lax", "jaxconv")] * 3
                times = pool.starmap(compiling, jobs, chunksize=1)
            theirs, ours = (statistics.median(times[first::2]) for first in (0, 1))
            print(f"  tracing and compiling 50 layers of {name}: {ours:.2f} s, lax {theirs:.2f} s")


if __name__ == "__main__":
    main()
