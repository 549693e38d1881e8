"""Classifies a photograph with ResNet-18's published weights and jaxconv's convolutions.

  python -m examples.resnet18 [IMAGE] [--implementation NAME] [--winograd] [--recipes]

With no image it uses a cat, and fails unless the logits match PyTorch's to 1e-3, and each recipe
of six bits or more keeps the top class.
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
# The `operands` of `Numerics`: one recipe, or a pair for x and w.
FOUR_BITS = {
    "mxfp4": "mxfp4",
    "nvfp4": "nvfp4",
    "int4": ("uint4", jaxconv.Recipe("int4", per_channel=True)),
}
RECIPES = {
    "int8": ("uint8", jaxconv.Recipe("int8", per_channel=True)),
    **{name: name for name in ("fp8", "fp8_e5m2", "mxfp8", "mxfp8_e5m2", "mxfp6", "mxfp6_e3m2")},
    **FOUR_BITS,
}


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


def signal_to_noise(found, expected):
    """Returns the ratio in decibels, for logits less their mean, which softmax ignores."""
    return 20 * np.log10(expected.std() / (found - expected).std())


def try_recipes(weights, x, logits):
    """Prints what each recipe does to the logits. Returns those that change the top class."""
    changed = []
    print(f"{'Recipe':<10} {'SNR':>8}  Top class")
    for name, operands in RECIPES.items():
        model = jaxconv.with_numerics(resnet18, jaxconv.Numerics(operands=operands))
        found = np.asarray(jax.jit(model)(weights, x))[0]
        print(f"{name:<10} {signal_to_noise(found, logits):5.1f} dB  {found.argmax()}", flush=True)
        if found.argmax() != logits.argmax():
            changed.append(name)
    return changed


def main(argv=None):
    from examples import photograph

    parser = console.Parser(description=__doc__)
    parser.add_argument("image", nargs="?", help="a photograph")
    parser.add_argument("--implementation", help="the convolutions' implementation")
    parser.add_winograd()
    parser.add_switch("--recipes", help="also run in fp8, int8, MX and the other low precisions")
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
    changed = try_recipes(weights, x, logits) if options.recipes else []
    if options.image:
        return 0
    expected = np.load(pathlib.Path(__file__).with_name("resnet18_logits.npy"))
    difference = np.abs(logits - expected).max()
    print(f"Largest difference from PyTorch's logits: {difference:.1e}")
    return 0 if difference <= TOLERANCE and {*changed} <= {*FOUR_BITS} else 1


if __name__ == "__main__":
    sys.exit(main())
