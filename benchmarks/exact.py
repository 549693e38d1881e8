"""Times exact and sequential sums beside fast ones, on a 96 to 96 channel 3x3x3 layer at 4x60x104.

The cost of an exact sum follows the range of its data, so the worst case is timed too. It also
times a whole portable ResNet-18.
"""

import functools
import time

import jax
import ml_dtypes
import numpy as np

import jaxconv
from benchmarks import portable_models
from examples import resnet18
from jaxconv.sweep import benchmark

SHAPES = (1, 4, 60, 104, 96), (3, 3, 3, 96, 96)


def gaussian(dtype: str) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    return [
        (rng.standard_normal(shape) * scale).astype(dtype)
        for shape, scale in zip(SHAPES, (1, 0.02), strict=True)
    ]


def widest(dtype: str) -> list[np.ndarray]:
    """The largest value, the smallest and an inf at every position, so no tile escapes them."""
    arrays, info = gaussian(dtype), ml_dtypes.finfo(dtype)
    for array in arrays:
        array[..., :3] = info.max, info.smallest_subnormal, np.inf
    return arrays


def cancelling(dtype: str) -> list[np.ndarray]:
    """Every sum is zero, so the kernel's error bound settles none of them."""
    x, w = gaussian(dtype)
    x[..., 1::2], w[..., 1::2, :] = x[..., ::2], -w[..., ::2, :]
    return [x, w]


def timer(accumulate: str, arrays: list[np.ndarray], implementation: str = "xla"):
    numerics = jaxconv.Numerics(accumulate=accumulate)
    options = {"padding": "causal", "numerics": numerics, "implementation": implementation}
    call = jax.jit(functools.partial(jaxconv.conv, **options))
    compiled = call.lower(*arrays).compile()
    return functools.partial(benchmark.seconds_per_call, compiled, *jax.device_put(arrays))


def seconds_to_compile(layers: int) -> float:
    """Returns the time to trace, lower and compile a stack of exact layers with bias and ReLU."""

    def stack(x, parameters):
        exact = jaxconv.Numerics(accumulate="exact")
        for w, bias in parameters:
            x = jaxconv.conv(x, w, bias, padding=1, activation="relu", numerics=exact)
        return x

    x, w, bias = (np.ones(shape, np.float32) for shape in ((1, 56, 56, 64), (3, 3, 64, 64), 64))
    start = time.perf_counter()
    jax.jit(stack).lower(x, [(w, bias)] * layers).compile()
    return time.perf_counter() - start


def resnet18_seconds() -> dict[str, float]:
    """Returns the time of the example on one 224x224 image, as it is and with every bit fixed."""
    arguments = portable_models.resnet18_weights(), portable_models.normal(1, 3, 224, 224)
    models = {
        "plain": resnet18.resnet18,
        "portable": jaxconv.with_numerics(resnet18.resnet18, portable_models.EXACT),
    }
    arguments = jax.device_put(arguments)
    compiled = {name: jax.jit(each).lower(*arguments).compile() for name, each in models.items()}
    timer = functools.partial(functools.partial, benchmark.seconds_per_call)
    return benchmark.interleaved_medians({k: timer(v, *arguments) for k, v in compiled.items()}, 9)


def main() -> None:
    print(f"50 exact layers compile in {seconds_to_compile(50):.1f} s", flush=True)
    plain, portable = resnet18_seconds().values()
    print(
        f"ResNet-18: {portable:.3f} s, {portable / plain:.1f}x the plain {plain:.3f} s", flush=True
    )
    for dtype in ("float16", "bfloat16", "float32"):
        usual = {mode: timer(mode, gaussian(dtype)) for mode in ("fast", "exact")}
        usual["exact kernel"] = timer("exact", gaussian(dtype), "cpu")
        seconds = benchmark.interleaved_medians(usual, 15)
        seconds["kernel, worst case"] = timer("exact", cancelling(dtype), "cpu")()
        seconds["exact, worst case"] = timer("exact", widest(dtype))()
        seconds["sequential"] = timer("sequential", gaussian(dtype))()
        for name, each in seconds.items():
            print(f"{dtype:10}{name:19}{each:8.3f} s{each / seconds['fast']:8.1f}x", flush=True)


if __name__ == "__main__":
    main()
