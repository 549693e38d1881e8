"""`Conv`, a replacement for `flax.nnx.Conv`."""

from typing import Literal, Unpack, overload

import jax
from jax.typing import ArrayLike

from jaxconv.nnx import padding as flax_padding
from jaxconv.nnx.layer import CallOptions, ConvLayer, Output
from jaxconv.ops.conv import conv

type _Sharding = jax.NamedSharding | jax.P | None


class Conv(ConvLayer):
    """`flax.nnx.Conv`, computed by `jaxconv.conv`.

    The parameters, their initial values and the arguments up to `bias_metadata` are Flax's, except
    as listed here. The later arguments are `jaxconv.conv`'s.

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

    @overload
    def __call__(
        self,
        inputs: ArrayLike,
        out_sharding: _Sharding = None,
        **kw: Unpack[CallOptions[Literal[False]]],
    ) -> jax.Array: ...
    @overload
    def __call__(
        self, inputs: ArrayLike, out_sharding: _Sharding = None, **kw: Unpack[CallOptions[bool]]
    ) -> Output: ...
    def __call__(
        self,
        inputs: ArrayLike,
        out_sharding: _Sharding = None,
        *,
        residual: ArrayLike | None = None,
        return_prenorm: bool = False,
        key: jax.Array | None = None,
    ) -> Output:
        """Returns activation(norm(inputs * kernel + bias + residual)).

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
        options = self._options(batch, x, residual, return_prenorm, key)
        y = conv(x, kernel, bias, padding=padding, padding_mode=modes, **options)
        return batch.restore(y if out_sharding is None else jax.sharding.reshard(y, out_sharding))
