"""Times emulated tensor cores beside fast sums, on a 96 to 96 channel 3x3x3 layer at 4x60x104.

python -m benchmarks.tensor_cores           Each unit, and the pure-JAX version once.
python -m benchmarks.tensor_cores --shapes  An H100's bfloat16 unit on other layers.
"""

import functools
import sys

import jax

import jaxconv
from benchmarks import exact, portable_models
from jaxconv.sweep import benchmark

UNITS = {
    "v100": ("float16",),
    "a100": ("bfloat16", "float32"),
    "ada": ("float8_e4m3fn",),
    "h100": ("float16", "bfloat16", "float32", "float8_e4m3fn"),
    "b200": ("float8_e4m3fn",),
}
LAYERS = {
    "ResNet-18's first": ((1, 224, 224, 3), (7, 7, 3, 64), {"stride": 2}),
    "ResNet-18's last": ((1, 7, 7, 512), (3, 3, 512, 512), {}),
    "channels-first": ((1, 64, 56, 56), (64, 64, 3, 3), {"layout": "channels_first"}),
    "pointwise": ((1, 1500, 384), (1, 384, 1536), {}),
    "depthwise": ((1, 56, 56, 192), (7, 7, 1, 192), {"groups": 192}),
    "Wan's last": ((1, 4, 60, 104, 96), (3, 3, 3, 96, 3), {}),
}


def compiled(arrays, accumulate, backward=False, **options):
    """Returns a timer, and the bytes of temporary memory."""
    numerics = jaxconv.Numerics(accumulate=accumulate)
    conv = functools.partial(jaxconv.conv, padding="same", numerics=numerics, **options)

    def both(*arrays):
        y, pull_back = jax.vjp(conv, *arrays)
        return pull_back(y)

    call = jax.jit(both if backward else conv).lower(*arrays).compile()
    timer = functools.partial(benchmark.seconds_per_call, call, *jax.device_put(arrays))
    return timer, call.memory_analysis().temp_size_in_bytes


def compare(name, arrays, gpu, fast_arrays=None, **options):
    fast, _ = compiled(fast_arrays or arrays, "fast", **options)
    emulated, memory = compiled(arrays, gpu, **options)
    seconds = benchmark.interleaved_medians({"fast": fast, gpu: emulated}, 3)
    ratio = seconds[gpu] / seconds["fast"]
    print(f"{name:34}{seconds[gpu]:8.3f} s{ratio:7.1f}x{memory / 2**20:7.1f} MiB", flush=True)


def main(*flags):
    if flags == ("--shapes",):
        for name, (*shapes, options) in LAYERS.items():
            arrays = [portable_models.normal(*shape).astype("bfloat16") for shape in shapes]
            compare(name, arrays, "h100", **options)
            compare(f"{name}, with gradients", arrays, "h100", backward=True, **options)
        return None
    if flags:
        return __doc__
    for gpu, dtypes in UNITS.items():
        for dtype in dtypes:  # The fast CPU kernels take no fp8.
            wide = exact.gaussian("bfloat16") if dtype.startswith("float8") else None
            compare(f"{gpu}, {dtype}", exact.gaussian(dtype), gpu, wide)
    x, w = exact.gaussian("bfloat16")
    for batch in (4, 16, 64):
        shapes = jax.ShapeDtypeStruct((batch, *x.shape[1:]), x.dtype), w
        call = functools.partial(
            jaxconv.conv, padding="same", numerics=jaxconv.Numerics(accumulate="h100")
        )
        memory = jax.jit(call).lower(*shapes).compile().memory_analysis().temp_size_in_bytes
        print(f"h100, bfloat16, batch {batch}: {memory / 2**20:.1f} MiB", flush=True)
    seconds = compiled([x, w], "h100", implementation="xla")[0]()
    print(f"h100, bfloat16, in pure JAX: {seconds:.1f} s")
    return None


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
