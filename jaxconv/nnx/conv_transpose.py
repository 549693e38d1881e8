"""`ConvTranspose`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import dtypes
from jax.typing import ArrayLike

from jaxconv.nnx import arguments
from jaxconv.nnx import padding as flax_padding
from jaxconv.nnx.arguments import BIAS_INIT, KERNEL_INIT, NO_METADATA, Initializer, Metadata
from jaxconv.nnx.layer import ConvLayer
from jaxconv.nnx.rms_norm import RMSNorm
from jaxconv.ops.conv import Padding
from jaxconv.ops.conv_transpose import conv_transpose
from jaxconv.spec import checks, geometry
from jaxconv.spec.numerics import Numerics


class ConvTranspose(ConvLayer):
    """`flax.nnx.ConvTranspose`, computed by `jaxconv.conv_transpose`.

    The parameters, their initial values and the arguments up to `bias_metadata` are Flax's. Those
    not listed here have `Conv`'s meanings and limits.

    Args:
      padding: By default Flax's: "SAME", "VALID", "CIRCULAR", or the zeros to put around the input
        once it is spread out by the stride.
      transpose_kernel: If True, the kernel is (*K, out_features/groups, in_features), that of the
        `Conv` which this layer is the transpose of. If False, it is (*K, in_features/groups,
        out_features), and its taps are in the opposite order.
      padding_convention: "flax", or "torch" for `padding` to trim the output, as it does in
        PyTorch and `jaxconv.conv_transpose`.
      output_padding: Outputs added at the end of each axis, as in PyTorch.
      feature_group_count: How many independent groups the features form.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: int | Sequence[int],
        strides: int | Sequence[int] | None = None,
        *,
        padding: Padding = "SAME",
        kernel_dilation: int | Sequence[int] | None = None,
        use_bias: bool = True,
        mask: ArrayLike | None = None,
        dtype: Any = None,
        param_dtype: Any = jnp.float32,
        precision: Any = None,
        kernel_init: Initializer = KERNEL_INIT,
        bias_init: Initializer = BIAS_INIT,
        transpose_kernel: bool = False,
        promote_dtype: Callable[..., Any] = dtypes.promote_dtype,
        preferred_element_type: Any = None,
        rngs: nnx.Rngs,
        kernel_metadata: Metadata = NO_METADATA,
        bias_metadata: Metadata = NO_METADATA,
        padding_convention: str = "flax",
        output_padding: int | Sequence[int] = 0,
        feature_group_count: int = 1,
        activation: str | tuple[str, float] | None = None,
        norm: RMSNorm | None = None,
        numerics: Numerics = Numerics(),
        workspace_limit: int | None = None,
        implementation: str | None = None,
    ) -> None:
        super().__init__(
            in_features,
            out_features,
            kernel_size,
            strides,
            padding=padding,
            kernel_dilation=kernel_dilation,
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
            feature_group_count=feature_group_count,
            activation=activation,
            norm=norm,
            numerics=numerics,
            workspace_limit=workspace_limit,
            implementation=implementation,
            swaps_features=checks.boolean("transpose_kernel", transpose_kernel),
        )
        flax_padding.check_transposed(self.padding, padding_convention)
        self.transpose_kernel = transpose_kernel
        self.padding_convention = padding_convention
        self.output_padding = arguments.per_axis(
            "output_padding", output_padding, len(self.kernel_size)
        )
        if self.padding == "CIRCULAR" and any(self.output_padding):
            raise ValueError(
                f"output_padding={output_padding!r} would lengthen a result that padding="
                "'CIRCULAR' makes one period long; leave it out."
            )

    def __call__(
        self,
        inputs: ArrayLike,
        *,
        residual: ArrayLike | None = None,
        return_prenorm: bool = False,
        key: jax.Array | None = None,
    ) -> Any:
        """Its arguments are those of a `Conv`'s call."""
        batch, x, kernel, bias = self._operands(inputs)
        if self.transpose_kernel:
            kernel = swap_features(kernel, self.feature_group_count)
        else:
            kernel = flip_taps(kernel)
        x, trimmed = self._padded(x)
        y = conv_transpose(
            x,
            kernel,
            bias,
            padding=trimmed,
            output_padding=self.output_padding,
            residual=batch.flatten("residual", residual),
            return_prenorm=return_prenorm,
            **self._options(x, key),
        )
        return batch.restore(y)

    def _padded(self, x: jax.Array) -> tuple[jax.Array, Padding]:
        """`conv_transpose`'s x and padding."""
        if self.padding_convention == "torch":
            return x, self.padding
        axes = self._axes(x)
        if self.padding == "CIRCULAR":
            wraps = (flax_padding.wrapped(axis, self.transpose_kernel) for axis in axes)
            added, trimmed = zip(*wraps, strict=True)
            return jnp.pad(x, ((0, 0), *added, (0, 0)), "wrap"), trimmed
        entries = geometry.padding_entries(self.padding, len(axes))
        return x, list(map(flax_padding.trimmed, entries, axes))


def swap_features(kernel: Any, groups: int) -> Any:
    """(*K, A/groups, B) as (*K, B/groups, A)."""
    *taps, per_group, whole = kernel.shape
    grouped = kernel.reshape(*taps, per_group, groups, whole // groups)
    return grouped.swapaxes(-1, -3).reshape(*taps, whole // groups, groups * per_group)


def flip_taps(kernel: Any) -> Any:
    return kernel[(slice(None, None, -1),) * (kernel.ndim - 2)]
