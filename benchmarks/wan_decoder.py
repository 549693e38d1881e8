"""The example Wan decoder at full width, with random weights, beside diffusers on a CPU.

python -m benchmarks.wan_decoder PYTHON_WITH_DIFFUSERS
"""

import functools
import pathlib
import subprocess
import sys
import tempfile
import time

import jax
import numpy as np

from examples import wan_checkpoint, wan_decoder
from jaxconv.sweep.benchmark import interleaved_medians, seconds_per_call

ROUNDS = 7
MODES = {"default": "fast", "Winograd": "winograd"}


def compile_seconds(weights, latents):
    """Of the first chunk's program and the later ones'. Also prints their memory."""
    start, histories = time.perf_counter(), {}
    for name in ("first", "later"):
        lowered = wan_decoder.decode_chunk.lower(
            weights, histories, latents[:, :, :1], None, "fast"
        )
        temporary = lowered.compile().memory_analysis().temp_size_in_bytes
        histories = lowered.out_info[1]
        kept = sum(each.size * each.dtype.itemsize for each in histories.values())
        print(
            f"{name} chunk: {temporary / 2**20:.0f} MiB temporary, {kept / 2**20:.0f} MiB history"
        )
    return time.perf_counter() - start


def compare(peer, folder):
    def diffusers(latents):
        np.save(folder / "latents.npy", latents)
        print(folder / "latents.npy", file=peer.stdin, flush=True)
        return float(peer.stdout.readline())

    print(peer.stdout.readline().strip(), f"JAX {jax.__version__}", sep=", ")
    weights = wan_checkpoint.load(folder)
    five = np.random.default_rng(0).standard_normal((1, 16, 5, 12, 16), np.float32)
    print(f"tracing and compiling: {compile_seconds(weights, five):.1f} s")
    diffusers(five)
    three, expected = five[:, :, :3], np.load(folder / "frames.npy")
    timers, differences = {"diffusers": lambda: diffusers(three)}, []
    for name, accumulate in MODES.items():
        decode = functools.partial(wan_decoder.decode, weights, accumulate=accumulate)
        differences.append(np.abs(decode(five) - expected).max())
        print(f"{name}: largest difference on 5 latent frames: {differences[-1]:.1e}")
        decode(three).block_until_ready()
        timers[name] = functools.partial(seconds_per_call, decode, three)
    seconds = interleaved_medians(timers, ROUNDS)
    print(*(f"{name}: {each:.2f} s" for name, each in seconds.items()), sep=", ")
    for name in MODES:
        print(f"{name} ratio on {three.shape}: {seconds['diffusers'] / seconds[name]:.2f}x")
    return 0 if all(each <= 1e-4 for each in differences) else 1


def main(python):
    script = pathlib.Path(wan_decoder.__file__).with_name("wan_peer.py")
    with tempfile.TemporaryDirectory() as folder:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([python, "-P", script, "serve", folder], **pipes) as peer:
            return compare(peer, pathlib.Path(folder))


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
