"""Shows what each GPU's fp8 accumulation does to ResNet-18, with no GPU.

  python -m examples.fp8_accumulation [--plot FILE]

Every convolution has fp8 operands, with a scale for each tensor. Each way to sum them is compared
with exact sums of the same operands, so what is left is the tensor cores' own error.
"""

import math
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxconv
from examples import console, resnet18

FP8, LARGEST = "float8_e4m3fn", 448
EXACT = jaxconv.Numerics(FP8, "exact")
PROMOTED = jaxconv.SumOrder(promote_every=128)
WAYS = {
    "Ada": jaxconv.Numerics(FP8, "ada"),
    "H100": jaxconv.Numerics(FP8, "h100"),
    "H100, promoted every 128": jaxconv.Numerics(FP8, "h100", order=PROMOTED),
    "B200": jaxconv.Numerics(FP8, "b200"),
}


def relative_error(found, expected):
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def scale_for(array):
    """Returns the power of two that brings an array just within fp8's range."""
    return 2.0 ** math.floor(math.log2(LARGEST / np.abs(array).max()))


def run_in_fp8(weights, image, numerics):
    """Returns the logits, and for each layer the length and the relative error of its sums."""
    layers = []

    def convolve(x, w, bias, *, residual, activation, stride, padding, layout, **_):
        scales = scale_for(x), scale_for(w)
        operands = x * scales[0], w * scales[1]
        options = {"stride": stride, "padding": padding, "layout": layout}
        sums, exact = (jaxconv.conv(*operands, numerics=n, **options) for n in (numerics, EXACT))
        layers.append((w[0].size, relative_error(sums, exact)))
        y = sums / math.prod(scales) + bias[:, None, None] + (0 if residual is None else residual)
        return jax.nn.relu(y) if activation else y

    return np.asarray(resnet18.resnet18(weights, image, convolve=convolve))[0], layers


def draw(results, exact, plain, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    for (name, (logits, layers)), marker in zip(results.items(), "osD^", strict=True):
        left.loglog(*zip(*layers, strict=True), marker, fillstyle="none", label=name)
        right.barh(name, relative_error(logits, exact))
    left.set(title="Each layer's sums", xlabel="Terms in a sum", ylabel="Error against exact sums")
    left.legend(loc="center right")
    right.barh("fp8 operands alone,\nagainst float32", relative_error(exact, plain), color="grey")
    right.set(title="The logits", xlabel="Error against exact sums")
    right.invert_yaxis()
    figure.savefig(path, dpi=90)


def main(argv=None):
    from examples import photograph

    parser = console.Parser(description=__doc__)
    parser.add_argument("--plot", default="fp8_accumulation.png", help="the file to draw in")
    options = parser.parse(argv)
    console.quiet_libraries()
    weights, image = resnet18.published_weights(), jnp.asarray(photograph.load())
    plain = np.asarray(jax.jit(resnet18.resnet18)(weights, image))[0]
    exact, _ = run_in_fp8(weights, image, EXACT)
    print(f"float32: class {plain.argmax()}")
    print(f"fp8, exact sums: class {exact.argmax()}, {relative_error(exact, plain):.1%} from that")
    results = {}
    for name, numerics in WAYS.items():
        logits, layers = results[name] = run_in_fp8(weights, image, numerics)
        print(
            f"{name}: class {logits.argmax()}, {relative_error(logits, exact):.1%} from exact "
            f"sums; its worst layer is {max(error for _, error in layers):.1e} from them"
        )
    try:
        draw(results, exact, plain, options.plot)
    except (OSError, ValueError) as error:
        parser.error(f"cannot draw --plot={options.plot}: {error}")
    print(f"The plot is in {options.plot}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
