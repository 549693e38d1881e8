"""Piper's decoder on a CPU, whole and streamed, beside onnxruntime.

python -m benchmarks.piper PYTHON_WITH_ONNXRUNTIME
"""

import functools
import pathlib
import subprocess
import sys
import tempfile

import jax
import numpy as np

import jaxconv
from examples import piper
from jaxconv.sweep.benchmark import interleaved_medians, seconds_per_call

ROUNDS = 21
CHUNKS = (2, 9, 32)  # In frames of 11.6 ms.
SENTENCES = (1, 4)


def queued(stream, latents, frames):
    """Starts each chunk as soon as it can, which is how JAX runs a loop of calls."""
    return list(piper.streamed(stream, latents, frames))


def played(stream, latents, frames):
    """Waits for each chunk's audio before it starts the next, as a player would."""
    return [np.asarray(audio) for audio in piper.streamed(stream, latents, frames)]


def print_memory(stream, chunk):
    state = stream.init()
    memory = jax.jit(stream.step).lower(state, chunk).compile().memory_analysis()
    kept = sum(each.nbytes for each in jax.tree.leaves(state))
    print(
        f"  {kept / 2**10:.0f} KiB of state, {memory.temp_size_in_bytes / 2**10:.0f} KiB temporary"
    )


def compare(peer, path):
    def onnxruntime():
        print(path, file=peer.stdin, flush=True)
        return float(peer.stdout.readline())

    print(peer.stdout.readline().strip(), f"JAX {jax.__version__}", sep=", ")
    weights, (sentence, _), whole = (
        piper.published_weights(),
        piper.recorded(),
        jax.jit(piper.decode),
    )
    stream = jaxconv.stream(functools.partial(piper.decode, weights), sentence[:, :1])
    for count in SENTENCES:
        latents = np.tile(sentence, (1, count, 1))
        np.save(path, np.ascontiguousarray(latents.mT))
        calls = {"whole": functools.partial(whole, weights, latents)}
        for frames in CHUNKS:
            for form in (queued, played):
                name = f"chunks of {frames}, {form.__name__}"
                calls[name] = functools.partial(form, stream, latents, frames)
        timers = {name: functools.partial(seconds_per_call, call) for name, call in calls.items()}
        timers["onnxruntime"] = onnxruntime
        interleaved_medians(timers, 1)  # Compiles.
        seconds = interleaved_medians(timers, ROUNDS)
        print(f"{latents.shape[1] * 256 / piper.SAMPLE_RATE:.1f} s of speech")
        for name, each in seconds.items():
            print(f"  {name:22}{1000 * each:7.1f} ms, {each / seconds['whole']:.2f}x the whole")
    print("Chunks of 9, for any length")
    print_memory(stream, sentence[:, :9])


def main(python):
    script = pathlib.Path(piper.__file__).with_name("piper_peer.py")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen([python, "-P", script, "serve"], **pipes) as peer,
    ):
        compare(peer, pathlib.Path(folder) / "latents.npy")


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
