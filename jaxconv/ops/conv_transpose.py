"""`conv_transpose`: a transposed convolution with the same options as `conv`."""

from collections.abc import Sequence
from typing import Literal

import jax
from jax.typing import ArrayLike

from jaxconv.dispatch.implementations import ImplementationName
from jaxconv.ops import call
from jaxconv.ops.options import AxisNames, Padding, Pair, prenorm_overloads
from jaxconv.ops.quantized.arguments import Requantize
from jaxconv.ops.quantized.array import Quantized
from jaxconv.spec.activation import ActivationLike
from jaxconv.spec.conv_arguments import build_conv_transpose_spec
from jaxconv.spec.layout import LayoutName
from jaxconv.spec.norm import Norm
from jaxconv.spec.numerics import Numerics

type TransposedMode = Literal["zeros", "circular"]


@prenorm_overloads
def conv_transpose(
    x: ArrayLike | Quantized,
    w: ArrayLike | Quantized,
    bias: ArrayLike | None = None,
    *,
    stride: int | Sequence[int] = 1,
    padding: Padding = 0,
    padding_mode: TransposedMode | Sequence[TransposedMode] = "zeros",
    output_padding: int | Sequence[int] = 0,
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
    """Computes a transposed convolution as PyTorch defines it, with `conv`'s numerics.

    On each axis, x[i] * w[k] is added to output i * stride + k * dilation - low. No work is spent
    on inserted zeros. Arguments that are not listed here are `conv`'s.

    Args:
      w: (*K, Cin/groups, Cout), or (Cin, Cout/groups, *K) if channels-first.
      padding: What is trimmed from the output: one entry, or one for each spatial axis. An entry
        is an int, (low, high) where negative amounts lengthen, "valid", or "same" or "causal",
        which both leave size * stride outputs. "causal" trims only at the end.
      padding_mode: "zeros" drops what is trimmed, and "circular" adds it to the other end, which
        transposes a circular `conv`. One mode, or one for each spatial axis.
      output_padding: Outputs added at the end of each axis: fewer than its stride or dilation.

    Returns:
      Along each axis, (size - 1) * stride + (k - 1) * dilation + 1 - low - high + output_padding
      outputs.
    """
    operands, spec = call.check(build_conv_transpose_spec, **locals())
    return call.run(operands, spec, key, implementation, requantize)
