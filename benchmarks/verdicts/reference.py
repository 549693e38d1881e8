"""A plain 2-D convolution in float64, which the usual tolerances are measured from."""

import math

import numpy as np

from benchmarks.verdicts.layers import Layer

ACTIVATIONS = {
    None: lambda z: z,
    "relu": lambda z: np.maximum(z, 0),
    "silu": lambda z: z * np.exp(-np.logaddexp(0, -z)),  # This sigmoid cannot overflow.
    "gelu": lambda z: z * np.vectorize(math.erfc, [z.dtype])(-z / math.sqrt(2)) / 2,
}


def channels_last(layer: Layer, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns x and the residual as NHWC, and w as HWIO."""
    if layer.layout == "channels_last":
        return arrays
    axes = {"x": (0, 2, 3, 1), "w": (2, 3, 1, 0), "bias": (0,), "residual": (0, 2, 3, 1)}
    return {name: array.transpose(axes[name]) for name, array in arrays.items()}


def convolve(layer: Layer, arrays: dict[str, np.ndarray]) -> np.ndarray:
    """Returns the layer's output in float64."""
    wide = {name: each.astype(np.float64) for name, each in channels_last(layer, arrays).items()}
    x = np.pad(wide["x"], [(0, 0), layer.padding, layer.padding, (0, 0)])
    height, width = layer.out_size
    y = np.zeros((layer.batch, height, width, layer.out_channels))
    for row, column in np.ndindex(layer.kernel, layer.kernel):
        moved = x[:, row * layer.dilation :: layer.stride, column * layer.dilation :: layer.stride]
        inputs = np.split(moved[:, :height, :width], layer.groups, axis=-1)
        filters = np.split(wide["w"][row, column], layer.groups, axis=-1)
        y += np.concatenate([a @ b for a, b in zip(inputs, filters, strict=True)], axis=-1)
    y = ACTIVATIONS[layer.activation](y + wide.get("bias", 0) + wide.get("residual", 0))
    return y if layer.layout == "channels_last" else y.transpose(0, 3, 1, 2)
