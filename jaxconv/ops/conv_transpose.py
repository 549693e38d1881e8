"""`conv_transpose`."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.typing import ArrayLike

from jaxconv.ops import arrays, call
from jaxconv.ops.conv import AxisNames, Padding
from jaxconv.spec.conv_arguments import build_conv_transpose_spec
from jaxconv.spec.norm import Norm
from jaxconv.spec.numerics import Numerics


def conv_transpose(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: int | Sequence[int] = 1,
    padding: Padding = 0,
    output_padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    layout: str = "channels_last",
    residual: ArrayLike | None = None,
    activation: str | tuple[str, float] | None = None,
    norm: Norm | None = None,
    return_prenorm: bool = False,
    numerics: Numerics = Numerics(),
    key: jax.Array | None = None,
    workspace_limit: int | None = None,
    implementation: str | None = None,
    axis_names: AxisNames = None,
) -> Any:
    """PyTorch's transposed convolution, with `conv`'s numerics and epilogue.

    On each axis, x[i] * w[k] is added to output i * stride + k * dilation - low. No work is spent
    on inserted zeros. Arguments that are not listed here are `conv`'s.

    Args:
      w: (*K, Cin/groups, Cout), or (Cin, Cout/groups, *K) if channels-first.
      padding: What is trimmed from the output: one entry, or one for each spatial axis. An entry
        is an int, (low, high) where negative amounts lengthen, "valid", or "same" or "causal",
        which both leave size * stride outputs. "causal" trims only at the end.
      output_padding: Outputs added at the end of each axis: fewer than its stride or dilation.

    Returns:
      Along each axis, (size - 1) * stride + (k - 1) * dilation + 1 - low - high + output_padding
      outputs.
    """
    operands, spec = call.check(
        build_conv_transpose_spec,
        arrays.as_array,
        x,
        w,
        bias,
        stride=stride,
        padding=padding,
        output_padding=output_padding,
        dilation=dilation,
        groups=groups,
        layout=layout,
        residual=residual,
        activation=activation,
        norm=norm,
        return_prenorm=return_prenorm,
        numerics=numerics,
        workspace_limit=workspace_limit,
        axis_names=axis_names,
    )
    return call.run(operands, spec, key, implementation)
