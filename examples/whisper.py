"""The convolutions of Whisper's front end, with the published weights.

  python -m examples.whisper [--winograd]

It fails unless the default and every pure-JAX implementation match PyTorch to 1e-4 on a
recorded chirp.
"""

import functools
import pathlib
import sys

import huggingface_hub
import numpy as np
import safetensors

import jaxconv
from examples import console

MODEL = "openai/whisper-tiny"
TOLERANCE = 1e-4


def front_end(tensor, mels, implementation=None, accumulate="fast"):
    """Returns (N, 384, frames / 2) features for (N, 80, frames) mel spectrograms."""
    conv = functools.partial(
        jaxconv.conv,
        padding=1,  # With stride 2, "same" would pad only the end.
        layout="channels_first",
        activation="gelu",
        numerics=jaxconv.Numerics(accumulate=accumulate),
        implementation=implementation,
    )
    x = conv(mels, tensor("model.encoder.conv1.weight"), tensor("model.encoder.conv1.bias"))
    return conv(
        x, tensor("model.encoder.conv2.weight"), tensor("model.encoder.conv2.bias"), stride=2
    )


def main(argv=None):
    parser = console.Parser(description=__doc__)
    parser.add_winograd()
    options = parser.parse(argv)
    console.quiet_libraries()
    accumulate = "winograd" if options.winograd else "fast"
    recorded, differences = np.load(pathlib.Path(__file__).with_name("whisper_chirp.npz")), []
    path = huggingface_hub.hf_hub_download(MODEL, "model.safetensors")
    with safetensors.safe_open(path, "numpy") as file:
        for implementation in (None, "xla", "reference", "im2col"):
            output = front_end(file.get_tensor, recorded["mels"], implementation, accumulate)
            differences.append(np.abs(output - recorded["output"]).max())
            print(f"{implementation or 'default'}: largest error {differences[-1]:.1e}")
    return 0 if all(each <= TOLERANCE for each in differences) else 1


if __name__ == "__main__":
    sys.exit(main())
