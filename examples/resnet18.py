"""Classifies a photograph with ResNet-18's published weights and jaxconv's convolutions.

  python -m examples.resnet18 [IMAGE] [--implementation NAME] [--winograd]

With no image it uses a cat, and fails unless the logits match PyTorch's to 1e-3.
"""

import functools
import pathlib

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from absl import app, flags
from jax import lax

import jaxconv
from examples import photograph

MODEL = "timm/resnet18.a1_in1k"
TOLERANCE = 1e-3
IMPLEMENTATION = flags.DEFINE_string("implementation", None, "conv's implementation.")
WINOGRAD = flags.DEFINE_bool("winograd", False, "Use Winograd's method, which is faster on a CPU.")


def resnet18(weights, x, implementation=None, accumulate="fast"):
    def layer(x, conv, norm, stride=1, residual=None, activation="relu"):
        """A batch norm in inference is a scale and a bias, so the whole layer is one call."""
        scale = weights[f"{norm}.weight"] / jnp.sqrt(weights[f"{norm}.running_var"] + 1e-5)
        w = weights[f"{conv}.weight"] * scale[:, None, None, None]
        return jaxconv.conv(
            x,
            w,
            weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * scale,
            stride=stride,
            padding=w.shape[-1] // 2,
            layout="channels_first",
            residual=residual,
            activation=activation,
            numerics=jaxconv.Numerics(accumulate=accumulate),
            implementation=implementation,
        )

    x = layer(x, "conv1", "bn1", stride=2)
    x = lax.reduce_window(
        x, -jnp.inf, lax.max, (1, 1, 3, 3), (1, 1, 2, 2), [(0, 0)] * 2 + [(1, 1)] * 2
    )
    for block in (f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)):
        shortcut, stride = x, 1
        if f"{block}.downsample.0.weight" in weights:
            stride = 2
            shortcut = layer(
                x, f"{block}.downsample.0", f"{block}.downsample.1", 2, activation=None
            )
        x = layer(x, f"{block}.conv1", f"{block}.bn1", stride)
        x = layer(x, f"{block}.conv2", f"{block}.bn2", residual=shortcut)
    return jnp.dot(x.mean((2, 3)), weights["fc.weight"].T, precision="highest") + weights["fc.bias"]


def main(argv):
    if len(argv) > 2:
        raise app.UsageError("Pass at most one image.")
    image = argv[1] if len(argv) == 2 else None
    try:
        x = photograph.load(image)
    except OSError as error:
        raise app.UsageError(f"Cannot read the image: {error}") from None
    weights = safetensors.numpy.load_file(
        huggingface_hub.hf_hub_download(MODEL, "model.safetensors")
    )
    accumulate = "winograd" if WINOGRAD.value else "fast"
    model = jax.jit(
        functools.partial(resnet18, implementation=IMPLEMENTATION.value, accumulate=accumulate)
    )
    logits = np.asarray(model(weights, x))[0]
    probabilities = jax.nn.softmax(logits)
    for index in np.argsort(-logits)[:3]:
        print(f"ImageNet class {index}: {probabilities[index]:.1%}")
    if image:
        return 0
    expected = np.load(pathlib.Path(__file__).with_name("resnet18_logits.npy"))
    difference = np.abs(logits - expected).max()
    print(f"Largest difference from PyTorch's logits: {difference:.1e}")
    return 0 if difference <= TOLERANCE else 1


if __name__ == "__main__":
    app.run(main)
