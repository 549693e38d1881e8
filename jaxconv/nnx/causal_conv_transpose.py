"""`CausalConvTranspose`, an upsampling layer for streams."""

from collections.abc import Sequence
from typing import Any, Literal, Unpack, overload

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import dtypes
from flax.typing import Initializer, PrecisionLike, PromoteDtypeFn
from jax.typing import ArrayLike, DTypeLike

from jaxconv.dispatch.implementations import ImplementationName
from jaxconv.nnx import arguments
from jaxconv.nnx import padding as flax_padding
from jaxconv.nnx.arguments import BIAS_INIT, KERNEL_INIT, NO_METADATA, Metadata
from jaxconv.nnx.conv_transpose import as_torch_taps
from jaxconv.nnx.layer import CallOptions, ConvLayer, Output, base_arguments
from jaxconv.nnx.rms_norm import RMSNorm
from jaxconv.ops.causal_conv import causal_conv_transpose, initial_history
from jaxconv.spec import checks
from jaxconv.spec.activation import ActivationLike
from jaxconv.spec.numerics import Numerics


class CausalConvTranspose(ConvLayer):
    """A `ConvTranspose` that is causal on its first spatial axis, and takes a stream in chunks.

    It holds no history: each call returns the next. Its parameters are those of a `ConvTranspose`,
    and so are the arguments that are not listed here.

    Args:
      padding: What is trimmed from each spatial axis after the first, as in PyTorch. "SAME" leaves
        size * stride outputs.
      output_padding: For the spatial axes after the first.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: int | Sequence[int],
        strides: int | Sequence[int] | None = None,
        *,
        padding: flax_padding.Padding = "SAME",
        kernel_dilation: int | Sequence[int] | None = None,
        use_bias: bool = True,
        mask: ArrayLike | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
        kernel_init: Initializer = KERNEL_INIT,
        bias_init: Initializer = BIAS_INIT,
        transpose_kernel: bool = False,
        promote_dtype: PromoteDtypeFn = dtypes.promote_dtype,
        preferred_element_type: DTypeLike | None = None,
        rngs: nnx.Rngs,
        kernel_metadata: Metadata = NO_METADATA,
        bias_metadata: Metadata = NO_METADATA,
        output_padding: int | Sequence[int] = 0,
        feature_group_count: int = 1,
        activation: ActivationLike = None,
        norm: RMSNorm | None = None,
        numerics: Numerics = Numerics(),
        workspace_limit: int | None = None,
        implementation: ImplementationName | None = None,
    ) -> None:
        self.transpose_kernel = checks.boolean("transpose_kernel", transpose_kernel)
        super().__init__(**base_arguments(locals()))
        self.output_padding = arguments.frozen(output_padding)

    def _check_padding(self) -> None:
        if isinstance(self.padding, str):
            checks.choice("padding", self.padding, ("SAME", "VALID", "same", "valid"))

    @overload
    def __call__(
        self,
        inputs: ArrayLike,
        history: ArrayLike | None = None,
        **kw: Unpack[CallOptions[Literal[False]]],
    ) -> tuple[jax.Array, jax.Array]: ...
    @overload
    def __call__(
        self, inputs: ArrayLike, history: ArrayLike | None = None, **kw: Unpack[CallOptions[bool]]
    ) -> tuple[Output, jax.Array]: ...
    def __call__(
        self,
        inputs: ArrayLike,
        history: ArrayLike | None = None,
        *,
        residual: ArrayLike | None = None,
        return_prenorm: bool = False,
        key: jax.Array | None = None,
    ) -> tuple[Output, jax.Array]:
        """Returns `stride` outputs for each frame of this chunk, and the next history.

        The arguments are as for `CausalConv`.
        """
        batch, x, kernel, bias = self._operands(inputs)
        options = self._options(batch, x, bias, residual, return_prenorm, key) | self._trimming()
        options["history"] = batch.flatten("history", history)
        return batch.restore(causal_conv_transpose(x, self._taps(kernel), bias, **options))

    def initial_history(self, inputs: ArrayLike) -> jax.Array:
        """Returns the array that `history=None` stands for, given a stream's first chunk."""
        batch, x, kernel, _ = self._operands(inputs)
        options = self._window() | self._trimming()
        return batch.restore(
            initial_history(x, self._taps(kernel), op="causal_conv_transpose", **options)
        )

    def _taps(self, kernel: jax.Array) -> jax.Array:
        return as_torch_taps(kernel, self.transpose_kernel, self.feature_group_count)

    def _trimming(self) -> dict[str, Any]:
        padding = self.padding.lower() if isinstance(self.padding, str) else self.padding
        return {"padding": padding, "output_padding": self.output_padding}
