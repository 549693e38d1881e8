"""A config's layers in int8 on a CPU, beside jaxconv's float32 and onnxruntime's QLinearConv.

python -m benchmarks.int8 PYTHON_WITH_ONNXRUNTIME [CONFIG] [avx2]

The config is resnet18 by default. "avx2" compiles jaxconv's kernels for a CPU with no VNNI. On such
a CPU onnxruntime saturates by default, so it is timed both ways.
"""

import dataclasses
import functools
import sys

import jax
import numpy as np

import jaxconv
from benchmarks import qlinear_conv
from jaxconv.cpu.codegen import host
from jaxconv.sweep import config
from jaxconv.sweep.benchmark import compiled_timer, interleaved_medians

ROUNDS = 15


def as_qlinear(problem):
    geometry = problem.spec().geometry
    *kernel, inputs, outputs = geometry.w_shape
    return qlinear_conv.layer_of(
        1,
        geometry.x_shape,
        (outputs, inputs, *kernel),
        strides=[axis.stride for axis in geometry.axes],
        dilations=[axis.dilation for axis in geometry.axes],
        pads=[*(axis.low for axis in geometry.axes), *(axis.high for axis in geometry.axes)],
        group=geometry.groups,
    )


def seconds_of(problem, peers):
    """Returns each contender's time. Both of jaxconv's calls add a bias."""
    layer = as_qlinear(problem)
    options, (x, w, bias, scales) = qlinear_conv.options_of(layer), qlinear_conv.operands_of(layer)
    w = dataclasses.replace(w, values=np.ascontiguousarray(w.values))
    in_int8 = functools.partial(qlinear_conv.in_jaxconv, **options)
    results = {name: peer.run(layer) for name, peer in peers.items()}
    if (np.asarray(in_int8(x, w, bias, scales)) != results["onnxruntime"]).any():
        print(f"{problem.name} differs from onnxruntime's.")
    calls = {
        "int8": (lambda arrays: in_int8(*arrays), (x, w, bias, scales)),
        "float32": (
            lambda arrays: jaxconv.conv(*arrays, **options),
            (x.dequantize(), w.dequantize(), np.float32(bias)),
        ),
    }
    timers = {
        name: compiled_timer(call, jax.device_put(arrays), False)[0]
        for name, (call, arrays) in calls.items()
    }
    return interleaved_medians(
        timers | {name: peer.seconds for name, peer in peers.items()}, ROUNDS
    )


def print_row(name, seconds):
    """Prints the int8 time, and each other contender's as a multiple of it."""
    ratios = "".join(f"{seconds[peer] / seconds['int8']:13.2f}x" for peer in list(seconds)[1:])
    print(f"{name:28}{1000 * seconds['int8']:12.3f}{ratios}", flush=True)


def main(python, name="resnet18", instructions=None):
    machine = host.current_host()
    if instructions == "avx2":
        machine = host.Host(machine.triple, "haswell", "", 8, 16, cores=machine.cores)
    problems = [each for each in config.load(name) if each.dtype == "float32" and each.OP == "conv"]
    totals, shares = {}, [(each.flop_share or each.flops) / each.flops for each in problems]
    with (
        qlinear_conv.peer_in(python) as peer,
        qlinear_conv.peer_in(python, "default") as default,
        host.forced_host(machine),
    ):
        peers = {"onnxruntime": peer, "its default": default}
        print(f"{peer.version}, JAX {jax.__version__}, {machine.name}, VNNI: {machine.has_vnni}")
        print(f"{'':28}{'int8, ms':>12}", *(f"{name:>13}" for name in ("float32", *peers)))
        for problem, share in zip(problems, shares, strict=True):
            print_row(problem.name.split(" dtype=")[0], seconds := seconds_of(problem, peers))
            for contender, each in seconds.items():
                totals[contender] = totals.get(contender, 0) + each * share / min(shares)
    print_row("All, as often as each occurs", totals)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    sys.exit(main(*sys.argv[1:]) if 2 <= len(sys.argv) <= 4 else __doc__)
