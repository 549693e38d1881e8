"""Times the planning and compiling of the CPU kernels for every third case of some models.

python -m benchmarks.kernel_compile
"""

import statistics
import time

from jaxconv.cpu import conv
from jaxconv.cpu.codegen import compiler, host
from jaxconv.cpu.layer import Layer
from jaxconv.sweep import config

CONFIGS = ("wan_cpu", "resnet18", "hifigan", "whisper", "depthwise")
VARIANTS = ("layout='channels_last'", "layout='channels_first'", "numerics.accumulate='winograd'")


def kernels(case):
    spec = case.spec()
    yield conv.forward_kernel, Layer.of(spec)
    if not spec.is_transposed:
        bare = spec.without_epilogue()
        yield conv.forward_kernel, Layer.of_input_gradient(bare, case.dtype)
        yield conv.weight_gradient_kernel, conv.weight_gradient_layer(bare, *[case.dtype] * 2)[0]


def seconds_to_compile(build, layer, machine):
    start = time.perf_counter()
    compiler.assembly(build(layer, machine).source(), machine)
    return time.perf_counter() - start


def main():
    for line in VARIANTS:
        cases = [case for name in CONFIGS for case in config.load(name, defaults=[line])]
        times = [
            (seconds_to_compile(*each, host.current_host()), case.name)
            for case in cases[::3]
            for each in kernels(case)
        ]
        median, (longest, name) = statistics.median(each for each, _ in times), max(times)
        print(
            f"{line}: {len(times)} kernels, median {median:.2f} s, at most {longest:.2f} s ({name})"
        )


if __name__ == "__main__":
    main()
