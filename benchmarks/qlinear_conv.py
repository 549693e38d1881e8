"""Compares seeded random QLinearConv layers with onnxruntime's, bit for bit.

python -m benchmarks.qlinear_conv PYTHON_WITH_ONNXRUNTIME [COUNT] [RECORDING.npz]

A recording holds onnxruntime's results, for the tests.
"""

import contextlib
import pathlib
import subprocess
import sys
import tempfile

import jax
import numpy as np

import jaxconv
from jaxconv.check import data


def layer_of(seed, x_shape, w_shape, types=("uint8", "int8"), zero_point_of_w=False, **attributes):
    """Returns QLinearConv's inputs and attributes. x is channels-last, and w as ONNX has it."""
    source, outputs = data.stream(seed), w_shape[0]

    def integers(shape, dtype):
        return data.make("normal", shape, dtype, source)

    def scales(shape, size):
        return np.float32(
            size * (1 + source.random_raw(np.prod(shape, dtype=int)) % 999 / 999)
        ).reshape(shape)

    spread = np.sqrt(np.prod(w_shape[1:])) * 100**2
    w_zero_point = integers((), types[1]) if zero_point_of_w else np.zeros((), types[1])
    return {name: np.asarray(each) for name, each in attributes.items()} | {
        "x": integers(x_shape, types[0]),
        "x_scale": scales((), 0.02),
        "x_zero_point": integers((), types[0]),
        "w": integers(w_shape, types[1]),
        "w_scale": scales((outputs,) if seed % 4 else (), 0.003),
        "w_zero_point": w_zero_point,
        "y_scale": scales((), 0.02 * 0.003 * spread / 30),
        "y_zero_point": integers((), types[0]),
        "bias": integers((outputs,), "int8").astype(np.int32) * np.int32(spread / 200),
    }


def random_layer(seed):
    draws = iter(data.stream(seed, 1).random_raw(64).tolist())

    def pick(*options):
        return options[next(draws) % len(options)]

    rank, groups = pick(1, 2, 2, 3), pick(1, 1, 1, 2, 16)
    inputs, outputs = (pick(1, 2) if groups > 2 else pick(1, 3, 8, 21) for _ in "io")
    types = pick(("uint8", "int8"), ("uint8", "uint8"), ("int8", "int8"))
    layer = layer_of(
        seed,
        (pick(1, 2), *(pick(5, 6, 15 // rank) for _ in range(rank)), groups * inputs),
        (groups * outputs, inputs, *(pick(1, 2, 3) for _ in range(rank))),
        types,
        types[1] == "uint8" or pick(False, False, True),
        strides=[pick(1, 1, 2) for _ in range(rank)],
        dilations=[pick(1, 1, 2) for _ in range(rank)],
        pads=[pick(0, 1, 2) for _ in range(2 * rank)],
        group=groups,
    )
    return {name: each for name, each in layer.items() if name != "bias" or seed % 3}


def operands_of(layer):
    """Returns the arrays of jaxconv's call, channels-last: x, w, the bias and `requantize`'s."""
    w_zero_point = layer["w_zero_point"] if layer["w_zero_point"].any() else None
    return (
        jaxconv.Quantized(layer["x"], layer["x_scale"], layer["x_zero_point"]),
        jaxconv.Quantized(
            np.moveaxis(layer["w"], (0, 1), (-1, -2)), layer["w_scale"], w_zero_point
        ),
        layer.get("bias"),
        (layer["y_scale"], layer["y_zero_point"]),
    )


def options_of(layer):
    return {
        "stride": layer["strides"].tolist(),
        "dilation": layer["dilations"].tolist(),
        "padding": layer["pads"].reshape(2, -1).T.tolist(),
        "groups": int(layer["group"]),
    }


def in_jaxconv(x, w, bias, scales, conv=jaxconv.conv, **options):
    return conv(x, w, bias, requantize=(x.values.dtype, *scales), **options).values


class Peer:
    """onnxruntime, in a process of its own."""

    def __init__(self, process, folder):
        self._process, self._path = process, pathlib.Path(folder) / "layer.npz"
        self.version = process.stdout.readline().strip()

    def _ask(self, line):
        print(line, file=self._process.stdin, flush=True)
        return float(self._process.stdout.readline())

    def run(self, layer):
        np.savez(self._path, **layer)
        self._ask(self._path)
        return np.load(f"{self._path}.npy")

    def seconds(self):
        """Times the last layer that was run."""
        return self._ask("")


@contextlib.contextmanager
def peer_in(python, mode="exact"):
    script = pathlib.Path(__file__).with_name("qlinear_peer.py")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen([python, "-P", script, mode], **pipes) as process,
    ):
        yield Peer(process, folder)


def main(python, count="300", recording=None):
    results, wrong, elements = {}, 0, 0
    with peer_in(python) as peer:
        for seed in range(int(count)):
            layer = random_layer(seed)
            expected = results[str(seed)] = peer.run(layer)
            for name in ("cpu", "xla"):
                y = in_jaxconv(*operands_of(layer), **options_of(layer), implementation=name)
                if differing := int((np.asarray(y) != expected).sum()):
                    print(f"Seed {seed}: {differing} of {y.size} elements differ in {name!r}.")
                wrong += bool(differing)
            elements += expected.size
            jax.clear_caches()
        print(f"{peer.version}: {wrong} mismatches in {count} layers of {elements:,} elements.")
    if recording:
        np.savez_compressed(recording, **results)
    return 1 if wrong else 0


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    sys.exit(main(*sys.argv[1:]) if 2 <= len(sys.argv) <= 4 else __doc__)
