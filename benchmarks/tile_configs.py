"""Checks that the Hopper kernel gives the bits of accumulate="h100" with every tile config.

python -m benchmarks.tile_configs  On a Hopper GPU if there is one, and otherwise interpreted.
"""

import contextlib
import sys

import jax
import numpy as np

from jaxconv.check.problems import ConvProblem
from jaxconv.dispatch import target
from jaxconv.pallas import choice, conv, hopper
from jaxconv.spec.target import Target
from jaxconv.testing import interpret_pallas


def layer(numerics=(), kind=ConvProblem, **fields):
    """Returns a layer with float32 results, and more than one block of channels."""
    defaults = {"dtype": "bfloat16", "in_channels": 40, "out_channels": 8, "kernel": 3}
    numerics = {"out_dtype": "float32", **dict(numerics)}
    return kind(name="layer", numerics=numerics, **defaults | fields)


def every_config():
    large = layer(size=[1025, 1026], batch=2, out_channels=256, kernel=[2, 1])
    return [tiling.config for tiling in conv.candidates(large.spec(), Target("cuda"))]


def layer_for(config):
    """Returns a layer whose order shows, and which fills a tile for each block of a cluster."""
    size, channels = [config.rows + 1, config.columns], config.out_channels
    return layer(size=size, batch=config.cluster, kernel=[2, 1], out_channels=channels)


def equals_the_mode(case, pattern="normal"):
    """Returns whether the kernel's fast sums are the oracle's emulated ones."""
    arrays = case.make_arrays(pattern)
    emulated = case.changed(accumulate="h100").with_arrays(arrays)
    expected = case.rows.assemble(emulated.oracle(np.arange(case.rows.count)).result())
    return np.array_equal(case.function("pallas")(arrays), expected, equal_nan=True)


def main():
    is_interpreted = hopper.why_not(target.default_target()) is not None
    configs, failures = every_config(), 0
    for config in configs:
        backend = interpret_pallas() if is_interpreted else contextlib.nullcontext()
        with backend, choice.forced_config(config):
            is_equal = equals_the_mode(layer_for(config))
        print(f"{config}: {'equal' if is_equal else 'DIFFERS'}", flush=True)
        failures += not is_equal
        jax.clear_caches()
    where = "in the interpreter" if is_interpreted else "on this GPU"
    print(f"{len(configs) - failures} of {len(configs)} configs are bitwise equal, {where}.")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(__doc__ if sys.argv[1:] else main())
