"""Times a channels-first pointwise layer inside `fori_loop` and unrolled, beside plain `lax`.

python -m benchmarks.loop
"""

import functools

import jax
from jax import lax

import jaxconv
from jaxconv.sweep import benchmark

STEPS = 16
LAYERS = {
    "xla": functools.partial(jaxconv.conv, layout="channels_first", implementation="xla"),
    "lax": lambda x, w: lax.conv(x, w, (1,), "VALID", precision="highest"),
}


def repeat(layer, unroll, x, w):
    return lax.fori_loop(0, STEPS, lambda _, x: layer(x, w), x, unroll=unroll)


def main():
    x = jax.random.normal(jax.random.key(0), (1, 256, 256))
    w = jax.random.normal(jax.random.key(1), (256, 256, 1)) / 16
    timers = {}
    for name, layer in LAYERS.items():
        for form, unroll in (("loop", False), ("unrolled", True)):
            compiled = jax.jit(functools.partial(repeat, layer, unroll)).lower(x, w).compile()
            timers[f"{name} {form}"] = functools.partial(benchmark.seconds_per_call, compiled, x, w)
    for name, seconds in benchmark.interleaved_medians(timers, rounds=15).items():
        print(f"{name:18}{seconds / STEPS * 1e3:8.3f} ms a step")


if __name__ == "__main__":
    main()
