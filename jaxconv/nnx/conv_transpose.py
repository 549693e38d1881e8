"""`ConvTranspose`, a replacement for `flax.nnx.ConvTranspose`."""

from collections.abc import Sequence
from typing import Literal, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.nnx.nn import dtypes
from flax.typing import Initializer, PrecisionLike, PromoteDtypeFn
from jax.typing import ArrayLike, DTypeLike

from jaxconv.dispatch.implementations import ImplementationName
from jaxconv.nnx import arguments
from jaxconv.nnx import padding as flax_padding
from jaxconv.nnx.arguments import BIAS_INIT, KERNEL_INIT, NO_METADATA, Metadata
from jaxconv.nnx.layer import CallOptions, ConvLayer, Output, base_arguments
from jaxconv.nnx.rms_norm import RMSNorm
from jaxconv.ops.conv_transpose import conv_transpose
from jaxconv.spec import checks, geometry, symbolic
from jaxconv.spec.activation import ActivationLike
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
        padding_convention: Literal["flax", "torch"] = "flax",
        output_padding: int | Sequence[int] = 0,
        feature_group_count: int = 1,
        activation: ActivationLike = None,
        norm: RMSNorm | None = None,
        numerics: Numerics = Numerics(),
        workspace_limit: int | None = None,
        implementation: ImplementationName | None = None,
    ) -> None:
        self.transpose_kernel = checks.boolean("transpose_kernel", transpose_kernel)
        self.padding_convention = padding_convention
        super().__init__(**base_arguments(locals()))
        self.output_padding = arguments.per_axis(
            "output_padding", output_padding, len(self.kernel_size)
        )
        if self.padding == "CIRCULAR" and any(self.output_padding):
            raise ValueError(
                f"output_padding={output_padding!r} would lengthen a result that padding="
                "'CIRCULAR' makes one period long; leave it out."
            )

    def _check_padding(self) -> None:
        flax_padding.check_transposed(self.padding, self.padding_convention)

    @overload
    def __call__(
        self, inputs: ArrayLike, **kw: Unpack[CallOptions[Literal[False]]]
    ) -> jax.Array: ...
    @overload
    def __call__(self, inputs: ArrayLike, **kw: Unpack[CallOptions[bool]]) -> Output: ...
    def __call__(
        self,
        inputs: ArrayLike,
        *,
        residual: ArrayLike | None = None,
        return_prenorm: bool = False,
        key: jax.Array | None = None,
    ) -> Output:
        """Returns the transposed convolution of `inputs`. The arguments are as for `Conv`."""
        batch, x, kernel, bias = self._operands(inputs)
        kernel = as_torch_taps(kernel, self.transpose_kernel, self.feature_group_count)
        options = self._options(batch, x, bias, residual, return_prenorm, key)
        axes = self._axes(x)
        extra = arguments.per_axis("output_padding", self.output_padding, len(axes))
        if self.padding_convention == "torch":
            options["padding"] = self.padding
        elif self.padding == "CIRCULAR":
            wraps = [flax_padding.wrapped(axis, self.transpose_kernel) for axis in axes]
            options |= {"padding": wraps, "padding_mode": "circular"}
        else:
            entries = geometry.padding_entries(self.padding, len(axes))
            options["padding"] = list(map(flax_padding.trimmed, entries, axes))
            ends = zip(axes, options["padding"], extra, strict=True)
            sizes = [axis.window(axis.size).size - sum(trim) + more for axis, trim, more in ends]
            if any(symbolic.surely_above(1, size) for size in sizes):
                return batch.restore(self._empty(x, sizes, options))
        return batch.restore(conv_transpose(x, kernel, bias, output_padding=extra, **options))


def as_torch_taps(kernel: jax.Array, transpose_kernel: bool, groups: int) -> jax.Array:
    """Returns Flax's kernel as `conv_transpose` takes it."""
    return swap_features(kernel, groups) if transpose_kernel else flip_taps(kernel)


def swap_features[T: (jax.Array, np.ndarray)](kernel: T, groups: int) -> T:
    """Returns a kernel of shape (*K, A/groups, B) rearranged as (*K, B/groups, A)."""
    *taps, per_group, whole = kernel.shape
    grouped = kernel.reshape(*taps, per_group, groups, whole // groups)
    return grouped.swapaxes(-1, -3).reshape(*taps, whole // groups, groups * per_group)


def flip_taps[T: (jax.Array, np.ndarray)](kernel: T) -> T:
    return kernel[(slice(None, None, -1),) * (kernel.ndim - 2)]
