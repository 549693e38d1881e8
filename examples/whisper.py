"""The convolutions of Whisper's front end, with the published weights.

  python -m examples.whisper [--winograd]

It fails unless the default and every pure-JAX implementation match PyTorch to 1e-4 on a
recorded chirp.
"""

import functools
import pathlib

import huggingface_hub
import numpy as np
import safetensors
from absl import app, flags

import jaxconv

MODEL = "openai/whisper-tiny"
TOLERANCE = 1e-4
WINOGRAD = flags.DEFINE_bool("winograd", False, "Use Winograd's method, which is faster on a CPU.")


def front_end(tensor, mels, implementation=None, accumulate="fast"):
    """(N, 80, frames) to (N, 384, frames / 2). With stride 2, "same" would not be Whisper's."""
    conv = functools.partial(
        jaxconv.conv,
        padding=1,
        layout="channels_first",
        activation="gelu",
        numerics=jaxconv.Numerics(accumulate=accumulate),
        implementation=implementation,
    )
    x = conv(mels, tensor("model.encoder.conv1.weight"), tensor("model.encoder.conv1.bias"))
    return conv(
        x, tensor("model.encoder.conv2.weight"), tensor("model.encoder.conv2.bias"), stride=2
    )


def main(_):
    accumulate = "winograd" if WINOGRAD.value else "fast"
    recorded, differences = np.load(pathlib.Path(__file__).with_name("whisper_chirp.npz")), []
    path = huggingface_hub.hf_hub_download(MODEL, "model.safetensors")
    with safetensors.safe_open(path, "numpy") as file:
        for implementation in (None, "xla", "reference", "im2col"):
            output = front_end(file.get_tensor, recorded["mels"], implementation, accumulate)
            differences.append(np.abs(output - recorded["output"]).max())
            print(f"{implementation or 'default'}: largest error {differences[-1]:.1e}")
    return 0 if all(each <= TOLERANCE for each in differences) else 1


if __name__ == "__main__":
    app.run(main)
