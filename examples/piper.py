"""Decodes speech with the published Piper voice: whole, as a stream, and exported.

  python -m examples.piper [--out speech.wav] [--chunk 9] [--export decoder.jax]

The latents of one sentence were recorded from the rest of the model. It writes the streamed audio,
and fails unless all three match onnxruntime's to 1e-5.
"""

import functools
import pathlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
import scipy.io.wavfile

import jaxconv
from examples import console

REPOSITORY, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
SAMPLE_RATE, TOLERANCE = 22050, 1e-5
STRIDES = (8, 8, 4)
DILATIONS = ((1, 2), (2, 6), (3, 12))  # Of the three residual blocks after each upsampling.


def decode(weights, latents):
    """Returns (N, 256 * T) samples for (N, T, 192) latents. It is HiFi-GAN, and knows no chunks."""

    def layer(op, name, x, **options):
        return op(
            x, weights[f"{name}.weight"], weights.get(f"{name}.bias"), padding="same", **options
        )

    def block(name, x, dilations):
        for i, dilation in enumerate(dilations):
            x = layer(jaxconv.conv, f"{name}.convs.{i}", leaky(x), dilation=dilation, residual=x)
        return x

    leaky = functools.partial(jax.nn.leaky_relu, negative_slope=0.1)
    x = layer(jaxconv.conv, "conv_pre", latents)
    for i, stride in enumerate(STRIDES):
        x = layer(jaxconv.conv_transpose, f"ups.{i}", leaky(x), stride=stride)
        a, b, c = (block(f"resblocks.{3 * i + j}", x, each) for j, each in enumerate(DILATIONS))
        x = (a + b + c) / 3
    return layer(jaxconv.conv, "conv_post", jax.nn.leaky_relu(x), activation="tanh")[..., 0]


def published_weights():
    """Returns the decoder's weights, channels-last."""
    import huggingface_hub
    import onnx

    weights = {}
    for tensor in onnx.load(huggingface_hub.hf_hub_download(REPOSITORY, VOICE)).graph.initializer:
        if tensor.name.startswith("dec."):
            array = onnx.numpy_helper.to_array(tensor)
            if array.ndim == 3:
                array = array.transpose((2, 0, 1) if ".ups." in tensor.name else (2, 1, 0))
            weights[tensor.name.removeprefix("dec.")] = jnp.asarray(array)
    return weights


def recorded():
    """Returns one sentence's latents, and onnxruntime's audio for them."""
    with np.load(pathlib.Path(__file__).with_name("piper_sentence.npz")) as file:
        return np.ascontiguousarray(file["latents"].mT), file["audio"][None]


def streamed(stream, latents, frames):
    """Yields the audio for each chunk of so many frames, and then for the rest."""
    state, end = stream.init(), latents.shape[1] // frames * frames
    for start in range(0, end, frames):
        state, audio = stream.step(state, latents[:, start : start + frames])
        yield audio
    yield stream.flush(state, latents[:, end:])


def exported(weights):
    """Returns the decoder as bytes that run on any number of frames, without jaxconv."""
    latents = jax.ShapeDtypeStruct(jax.export.symbolic_shape("1, frames, 192"), "float32")
    return jax.export.export(jax.jit(functools.partial(decode, weights)))(latents).serialize()


def main(argv=None):
    parser = console.Parser(description=__doc__)
    parser.add_argument("--out", default="speech.wav", help="where to write the audio")
    parser.add_argument("--chunk", type=int, default=9, help="frames of 11.6 ms in each chunk")
    parser.add_argument("--export", type=pathlib.Path, help="where to write the exported decoder")
    options = parser.parse(argv)
    if options.chunk < 1:
        parser.error(f"--chunk={options.chunk}; pass at least 1.")
    console.quiet_libraries()
    weights, (latents, expected) = published_weights(), recorded()
    stream = jaxconv.stream(functools.partial(decode, weights), latents[:, : options.chunk])
    print(f"{stream}: the audio is {1000 * stream.delay / SAMPLE_RATE:.0f} ms late")
    program = exported(weights)
    results = {
        "whole": jax.jit(decode)(weights, latents),
        "streamed": np.hstack(list(streamed(stream, latents, options.chunk)))[:, stream.delay :],
        "exported": jax.export.deserialize(program).call(latents),
    }
    errors = {name: np.abs(audio - expected).max() for name, audio in results.items()}
    for name, error in errors.items():
        print(f"{name}: largest error {error:.1e}")
    try:
        samples = np.round(32767 * results["streamed"][0]).astype(np.int16)
        scipy.io.wavfile.write(options.out, SAMPLE_RATE, samples)
        if options.export:
            options.export.write_bytes(program)
    except OSError as error:
        parser.error(f"{error.filename} cannot be written: {error.strerror}.")
    print(f"Wrote {len(samples) / SAMPLE_RATE:.1f} s of speech to {options.out}")
    return 0 if all(each <= TOLERANCE for each in errors.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
