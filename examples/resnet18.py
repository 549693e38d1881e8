"""Classifies a photograph with ResNet-18's published weights and jaxconv's convolutions.

  python -m examples.resnet18 [IMAGE] [--implementation NAME] [--winograd]

With no image it uses a cat, and fails unless the logits match PyTorch's to 1e-3.
"""

import functools
import pathlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxconv
from examples import console

MODEL = "timm/resnet18.a1_in1k"
TOLERANCE = 1e-3


def resnet18(weights, x, implementation=None, accumulate="fast", convolve=jaxconv.conv):
    def layer(x, conv, norm, stride=1, residual=None, activation="relu"):
        """Returns conv, batch norm and ReLU in one call, with the norm folded into the weights."""
        scale = weights[f"{norm}.weight"] / jnp.sqrt(weights[f"{norm}.running_var"] + 1e-5)
        w = weights[f"{conv}.weight"] * scale[:, None, None, None]
        return convolve(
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


def published_weights():
    import huggingface_hub  # `resnet18` itself needs none of these.
    import safetensors.numpy

    return safetensors.numpy.load_file(huggingface_hub.hf_hub_download(MODEL, "model.safetensors"))


def main(argv=None):
    from examples import photograph

    parser = console.Parser(description=__doc__)
    parser.add_argument("image", nargs="?", help="a photograph")
    parser.add_argument("--implementation", help="the convolutions' implementation")
    parser.add_winograd()
    options = parser.parse(argv)
    console.quiet_libraries()
    try:
        x = photograph.load(options.image)
    except OSError as error:
        parser.error(f"cannot read the image: {error}")
    weights = published_weights()
    accumulate = "winograd" if options.winograd else "fast"
    model = jax.jit(
        functools.partial(resnet18, implementation=options.implementation, accumulate=accumulate)
    )
    logits = np.asarray(model(weights, x))[0]
    probabilities = jax.nn.softmax(logits)
    for index in np.argsort(-logits)[:3]:
        print(f"ImageNet class {index}: {probabilities[index]:.1%}")
    if options.image:
        return 0
    expected = np.load(pathlib.Path(__file__).with_name("resnet18_logits.npy"))
    difference = np.abs(logits - expected).max()
    print(f"Largest difference from PyTorch's logits: {difference:.1e}")
    return 0 if difference <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
