"""`conv`: a convolution with a fused bias, residual, norm and activation."""

from collections.abc import Sequence

import jax
from jax.typing import ArrayLike

from jaxconv.dispatch.implementations import ImplementationName
from jaxconv.ops import call
from jaxconv.ops.options import AxisNames, Padding, Pair, prenorm_overloads
from jaxconv.ops.packing import PackedWeights
from jaxconv.ops.quantized.arguments import Requantize
from jaxconv.ops.quantized.array import Quantized
from jaxconv.spec.activation import ActivationLike
from jaxconv.spec.conv_arguments import build_conv_spec
from jaxconv.spec.geometry import PaddingMode
from jaxconv.spec.layout import LayoutName
from jaxconv.spec.norm import Norm
from jaxconv.spec.numerics import Numerics


@prenorm_overloads
def conv(
    x: ArrayLike | Quantized,
    w: ArrayLike | Quantized | PackedWeights,
    bias: ArrayLike | None = None,
    *,
    stride: int | Sequence[int] = 1,
    padding: Padding = "valid",
    padding_mode: PaddingMode | Sequence[PaddingMode] = "zeros",
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    layout: LayoutName = "channels_last",
    residual: ArrayLike | None = None,
    activation: ActivationLike = None,
    norm: Norm | None = None,
    return_prenorm: bool = False,
    numerics: Numerics = Numerics(),
    key: jax.Array | None = None,
    workspace_limit: int | None = None,
    implementation: ImplementationName | None = None,
    axis_names: AxisNames = None,
    requantize: Requantize = None,
) -> jax.Array | Pair:
    """Cross-correlates x with w on any spatial axes: activation(norm(x * w + bias + residual)).

    Products are summed in float32 (float64 for float64 input), never in TF32 or half precision.
    All that follows is applied at that width, and the result is rounded once.
    `numerics` adds other roundings, and sums whose bits are the same on every backend. All
    roundings are straight-through under differentiation.

    Args:
      x: (N, *S, Cin), or (N, Cin, *S) if channels-first. float64, float32, float16, bfloat16,
        fp8, fp6, fp4, complex, integers of up to 8 bits if w is too, or a `Quantized`.
      w: (*K, Cin/groups, Cout), or (Cout, Cin/groups, *K) if channels-first, or packed weights.
        It may be a `Quantized` too.
      bias: (Cout,). With scaled integers, an integer bias is added before the scales are applied.
      stride: One value, or one for each spatial axis.
      padding: One entry, or one for each spatial axis. An entry is an int, (low, high) where
        negative amounts crop, "valid", "same" or "causal". A bare "causal" is causal on the first
        spatial axis and "same" on the rest.
      padding_mode: "zeros", "replicate", "reflect" or "circular": one, or one for each axis.
      dilation: The spacing of the kernel's taps: one value, or one for each spatial axis.
      groups: How many independent groups the channels form.
      layout: "channels_last" or "channels_first".
      residual: An array that broadcasts to the output's shape, added after the bias.
      activation: "relu", "leaky_relu", "elu", "silu", "gelu" (with erf), "gelu_tanh", "tanh",
        "sigmoid" or "snake". A pair sets the slope of "leaky_relu" (0.01), or the alpha of "elu" or
        "snake" (1). With no norm, Snake's may be an array of (Cout,), which has a gradient.
      norm: `Norm(gamma)`, to apply `rms_norm` over the output channels before the activation.
      return_prenorm: Whether to return the value before the norm too, stored as the result is.
      numerics: Where to round, and to what.
      key: A random key, for stochastic rounding. The other modes do not read it.
      workspace_limit: The most temporary memory that the call may use, in bytes.
      implementation: "reference", "im2col", "xla", "cpu", "pallas", or None for the best one known
        to be right. A named one never falls back to another.
      axis_names: Only inside `shard_map`: for each spatial axis, the mesh axis that splits it, or
        None. Devices then exchange halos, and the padding is that of the whole array.
      requantize: Makes the result a `Quantized`: a recipe, whose blocks run along the channels, or
        (format, scale, zero_point) with given scales.

    Returns:
      (N, *out, Cout), or (N, Cout, *out) if channels-first, in `numerics.out_dtype`. With
      `return_prenorm`, the pair (result, value before the norm).

    Raises:
      ValueError, TypeError: An argument is wrong, or `workspace_limit` cannot be met.
      NotImplementedError: The implementation cannot run this call.
    """
    operands, spec = call.check(build_conv_spec, **locals())
    return call.run(operands, spec, key, implementation, requantize)
