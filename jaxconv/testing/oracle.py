"""Convolutions, contractions and norms in NumPy, by the numerics contract.

They take `jaxconv`'s arguments, and share only the reading of those with it: no arithmetic. Exact
sums are in Python's integers. Fast sums are in float64: exact for dyadic data, and far more
accurate than float32 for any other.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jaxconv.ops.quantized.array import Quantized
from jaxconv.ops.quantized.quantize import read as read_scales
from jaxconv.oracle import activations
from jaxconv.oracle.contraction import Contraction
from jaxconv.oracle.convolution import Convolution
from jaxconv.oracle.elementary import elementary
from jaxconv.oracle.im2col import Patches
from jaxconv.oracle.norm import NormCall
from jaxconv.oracle.quantization import arrays as quantized
from jaxconv.oracle.rounding import Key, as_numpy, format_limits, noise_at, round_to, store, widen
from jaxconv.oracle.tensor_cores.arrays import tensor_core_dot
from jaxconv.oracle.tensor_cores.scalar import scalar_tensor_core_dot
from jaxconv.oracle.transposed import convolution_of
from jaxconv.spec.activation import Activation, ActivationLike, parse_activation
from jaxconv.spec.conv_arguments import OpName
from jaxconv.spec.numerics import RoundingName
from jaxconv.spec.quantization.recipes import RecipeLike

__all__ = [
    "activate",
    "activation_slope",
    "contract",
    "contract_gradients",
    "conv",
    "conv_gradients",
    "dequantize",
    "elementary",
    "format_limits",
    "group_norm",
    "group_norm_gradients",
    "im2col",
    "quantize",
    "rms_norm",
    "rms_norm_gradients",
    "round_to",
    "scalar_tensor_core_dot",
    "store",
    "tensor_core_dot",
]


def conv(
    x: ArrayLike | Quantized,
    w: ArrayLike | Quantized,
    bias: ArrayLike | None = None,
    *,
    positions: ArrayLike | None = None,
    op: OpName = "conv",
    **options: Any,
) -> Any:
    """Returns the result of `jaxconv.conv(x, w, bias, **options)`.

    Args:
      positions: An integer array of shape (P, 1 + rank), each row a batch index and then a spatial
        position of the output. Only those are computed, and the result is (P, Cout).
      op: The name of another of the convolutions, for its result without any history.
    """
    call = convolution_of(x, w, bias, positions, op, **options)
    return _with_scales(call, call.as_output(call.result()), positions is None)


def conv_gradients(
    cotangent: ArrayLike,
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    positions: ArrayLike | None = None,
    op: OpName = "conv",
    **options: Any,
) -> dict[str, np.ndarray]:
    """Returns the gradients of those of "x", "w", "bias", "residual", "gamma" and "history" given.

    `cotangent` has the shape that `conv` returns. With `positions`, it is zero everywhere else.
    The gradient of Snake's alpha for each channel is "frequency".
    """
    call = convolution_of(x, w, bias, positions, op, **options)
    gradients = call.gradients(call.as_rows(cotangent))
    if "residual" in gradients:
        gradients["residual"] = gradients["residual"].reshape(np.shape(options["residual"]))
    if options.get("history") is not None:
        time = call.spec.time_axis
        length = np.shape(options["history"])[time]
        gradients["history"], gradients["x"] = np.split(gradients["x"], [length], time)
    return gradients


def contract(
    subscripts: str,
    a: ArrayLike | Quantized,
    b: ArrayLike | Quantized,
    c: ArrayLike | None = None,
    **options: Any,
) -> Any:
    """Returns the result of `jaxconv.contract` with these arguments."""
    call = Contraction.build(subscripts, a, b, c, **options)
    return _with_scales(call, call.result(), is_whole=True)


def _with_scales(call: Convolution | Contraction, y: np.ndarray, is_whole: bool) -> Any:
    """Returns a result, as a `Quantized` if it is whole and requantised."""
    if call.scaling is None or (output := call.scaling.output) is None:
        return y
    if output.given is not None:
        q = output.given
        zero_point = None if q.zero_point is None else store(q.zero_point, output.recipe.dtype)
        return Quantized(y, q.scale, zero_point, None, q.block_size) if is_whole else y
    if not is_whole:
        raise ValueError("requantize finds its scales from the whole result; leave out positions.")
    rounding = call.spec.numerics.rounding
    noise = noise_at(call.key, np.arange(y.size).reshape(y.shape), rounding)
    return quantized.quantize(y, output.recipe, output.axes, rounding=rounding, noise=noise)


def quantize(
    x: ArrayLike,
    format: RecipeLike,
    *,
    rounding: RoundingName = "nearest",
    saturate: bool = True,
    key: Key = None,
    **options: Any,
) -> Quantized:
    """Returns the result of `jaxconv.quantize`, with NumPy arrays as its leaves."""
    x = np.asarray(x)
    options.pop("zero_clipped_gradient", None)
    recipe, axes, given = read_scales(x.shape, format, as_numpy, **options)
    noise = noise_at(key, np.arange(x.size).reshape(x.shape), rounding)
    how: dict[str, Any] = {"rounding": rounding, "saturate": saturate, "noise": noise}
    return quantized.quantize(x, recipe, axes, given, **how)


def dequantize(q: Quantized, dtype: DTypeLike = "float32") -> np.ndarray:
    """Returns the result of `q.dequantize(dtype)`."""
    name = np.dtype(dtype).name
    return store(quantized.dequantize(q, "float64" if name == "float64" else "float32"), name)


def contract_gradients(
    cotangent: ArrayLike,
    subscripts: str,
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike | None = None,
    **options: Any,
) -> dict[str, np.ndarray]:
    """Returns the gradients of "a", "b" and, if it is given, "c", as `jax.vjp` defines them."""
    call = Contraction.build(subscripts, a, b, c, **options)
    if (shape := np.shape(cotangent)) != call.spec.out_shape:
        raise ValueError(f"cotangent has shape {shape}; pass the result's, {call.spec.out_shape}.")
    return call.gradients(widen(cotangent))


def rms_norm(x: ArrayLike, gamma: ArrayLike, **options: Any) -> np.ndarray:
    """Returns the result of `jaxconv.rms_norm`, computed in float64."""
    call = NormCall.of_rms_norm(x, gamma, **options)
    return call.as_output(call.result())


def rms_norm_gradients(
    cotangent: ArrayLike, x: ArrayLike, gamma: ArrayLike, **options: Any
) -> dict[str, np.ndarray]:
    """Returns the gradients of "x" and "gamma"."""
    call = NormCall.of_rms_norm(x, gamma, **options)
    return call.gradients(call.as_rows(cotangent))


def group_norm(
    x: ArrayLike, gamma: ArrayLike | None, beta: ArrayLike | None, **options: Any
) -> np.ndarray:
    """Returns the result of `jaxconv.group_norm`, computed in float64."""
    call = NormCall.of_group_norm(x, gamma, beta, **options)
    return call.as_output(call.result())


def group_norm_gradients(
    cotangent: ArrayLike,
    x: ArrayLike,
    gamma: ArrayLike | None,
    beta: ArrayLike | None,
    **options: Any,
) -> dict[str, np.ndarray]:
    """Returns the gradients of "x", "gamma" and, if it is given, "beta"."""
    call = NormCall.of_group_norm(x, gamma, beta, **options)
    gradients = call.gradients(call.as_rows(cotangent))
    return {"beta" if name == "bias" else name: each for name, each in gradients.items()}


def im2col(
    x: ArrayLike,
    kernel_shape: tuple[int, ...],
    *,
    out_dtype: DTypeLike | None = None,
    **options: Any,
) -> np.ndarray:
    """Returns the result of `jaxconv.im2col`, by an index gather and a cast."""
    x = np.asarray(x)
    first = options.get("layout") == "channels_first"
    shape = (1, x.shape[1], *kernel_shape) if first else (*kernel_shape, x.shape[-1], 1)
    call = convolution_of(x, np.zeros(shape, x.dtype), None, None, "conv", **options)
    rows = Patches(call, np.dtype(x.dtype if out_dtype is None else out_dtype).name).result()
    return rows.reshape(*call.spec.geometry.y_shape[:-1], call.spec.geometry.terms)


def activate(z: ArrayLike, activation: ActivationLike, dtype: DTypeLike) -> np.ndarray:
    """Returns an activation of z in float64. Its slope or alpha is first rounded to `dtype`."""
    return activations.activate(widen(z), _parsed(activation), np.dtype(dtype).name)


def activation_slope(z: ArrayLike, activation: ActivationLike) -> np.ndarray:
    """Returns an activation's derivative at z, in float64."""
    return activations.activation_slope(widen(z), _parsed(activation))


def _parsed(activation: ActivationLike) -> Activation | None:
    return activation if isinstance(activation, Activation) else parse_activation(activation)
