"""`Conv`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import dtypes
from jax import lax
from jax.typing import ArrayLike

from jaxconv.nnx import arguments
from jaxconv.nnx import padding as flax_padding
from jaxconv.nnx.arguments import BIAS_INIT, KERNEL_INIT, NO_METADATA, Initializer, Metadata
from jaxconv.nnx.layer import ConvLayer
from jaxconv.nnx.rms_norm import RMSNorm
from jaxconv.ops.conv import Padding, conv
from jaxconv.spec.numerics import Numerics


class Conv(ConvLayer):
    """`flax.nnx.Conv`, computed by `jaxconv.conv`.

    The parameters, their initial values and the arguments up to `bias_metadata` are Flax's, but
    for those listed here. The later arguments are `jaxconv.conv`'s.

    Args:
      kernel_size: One to three sizes. An int makes a 1-D layer.
      padding: As in Flax, or as in `jaxconv.conv`.
      input_dilation: Refused unless 1.
      precision: Refused unless None or the highest, which are the same here.
      conv_general_dilated: Refused unless the default.
      preferred_element_type: Another name for `numerics.out_dtype`.
      rngs: Stochastic rounding forks its "rounding" stream, or else the default one. After
        `eval()`, the layer rounds to nearest.
      norm: An `RMSNorm` of `out_features`, to apply before the activation.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: int | Sequence[int],
        strides: int | Sequence[int] | None = 1,
        *,
        padding: Padding = "SAME",
        input_dilation: int | Sequence[int] | None = 1,
        kernel_dilation: int | Sequence[int] | None = 1,
        feature_group_count: int = 1,
        use_bias: bool = True,
        mask: ArrayLike | None = None,
        dtype: Any = None,
        param_dtype: Any = jnp.float32,
        precision: Any = None,
        kernel_init: Initializer = KERNEL_INIT,
        bias_init: Initializer = BIAS_INIT,
        conv_general_dilated: Callable[..., Any] = lax.conv_general_dilated,
        promote_dtype: Callable[..., Any] = dtypes.promote_dtype,
        preferred_element_type: Any = None,
        rngs: nnx.Rngs,
        kernel_metadata: Metadata = NO_METADATA,
        bias_metadata: Metadata = NO_METADATA,
        padding_mode: str | Sequence[str] = "zeros",
        activation: str | tuple[str, float] | None = None,
        norm: RMSNorm | None = None,
        numerics: Numerics = Numerics(),
        workspace_limit: int | None = None,
        implementation: str | None = None,
    ) -> None:
        rank = len(arguments.kernel_size(kernel_size))
        if max(arguments.steps("input_dilation", input_dilation, rank)) > 1:
            raise NotImplementedError(
                f"input_dilation={input_dilation!r} makes a transposed convolution; use "
                f"ConvTranspose with strides={input_dilation!r}, and the same kernel and padding."
            )
        if conv_general_dilated is not lax.conv_general_dilated:
            raise NotImplementedError(
                f"conv_general_dilated={conv_general_dilated!r} would replace jaxconv.conv; leave "
                "it out, and choose with implementation= and numerics=."
            )
        super().__init__(
            in_features,
            out_features,
            kernel_size,
            strides,
            padding=padding,
            kernel_dilation=kernel_dilation,
            feature_group_count=feature_group_count,
            use_bias=use_bias,
            mask=mask,
            dtype=dtype,
            param_dtype=param_dtype,
            precision=precision,
            kernel_init=kernel_init,
            bias_init=bias_init,
            promote_dtype=promote_dtype,
            preferred_element_type=preferred_element_type,
            rngs=rngs,
            kernel_metadata=kernel_metadata,
            bias_metadata=bias_metadata,
            padding_mode=padding_mode,
            activation=activation,
            norm=norm,
            numerics=numerics,
            workspace_limit=workspace_limit,
            implementation=implementation,
        )
        flax_padding.check(self.padding, self.padding_mode)

    def __call__(
        self,
        inputs: ArrayLike,
        out_sharding: Any = None,
        *,
        residual: ArrayLike | None = None,
        return_prenorm: bool = False,
        key: jax.Array | None = None,
    ) -> Any:
        """Computes activation(norm(inputs * kernel + bias + residual)).

        Args:
          inputs: (*batch, *S, in_features), with any number of batch axes.
          out_sharding: What to reshard the result to, on explicit mesh axes. As in Flax, it is for
            the result with its batch axes merged into one.
          residual: An array of the result's shape.
          return_prenorm: Whether to return the pair (result, value before the norm).
          key: A key for stochastic rounding, in place of the next from the layer's stream.
        """
        batch, x, kernel, bias = self._operands(inputs)
        padding, modes = flax_padding.for_conv(self.padding, self._axes(x))
        y = conv(
            x,
            kernel,
            bias,
            padding=padding,
            padding_mode=modes,
            residual=batch.flatten("residual", residual),
            return_prenorm=return_prenorm,
            **self._options(x, key),
        )
        return batch.restore(y if out_sharding is None else jax.sharding.reshard(y, out_sharding))
