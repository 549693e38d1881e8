"""The types of the layers' arguments, and checks that refuse what jaxconv does not support."""

import types
from collections.abc import Mapping
from typing import Any

from flax import nnx
from jax import lax

from jaxconv.spec import checks

type Metadata = Mapping[str, Any]  # Flax passes it on as keyword arguments.

NO_METADATA: Metadata = types.MappingProxyType({})
KERNEL_INIT = nnx.initializers.lecun_normal()
BIAS_INIT = nnx.initializers.zeros_init()
_FULL_PRECISION = (lax.Precision.HIGHEST, "highest", "float32")


def frozen(value: object) -> Any:
    """Returns `value` with lists and arrays as tuples, because `jit` hashes a layer's options."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    return tuple(map(frozen, value)) if isinstance(value, list | tuple) else value


def kernel_size(value: object) -> tuple[int, ...]:
    sizes = frozen(value)
    sizes = sizes if isinstance(sizes, tuple) else (sizes,)
    if not 1 <= len(sizes) <= 3:
        raise ValueError(f"kernel_size={value!r} has {len(sizes)} axes; pass 1 to 3 sizes.")
    return tuple(checks.integer("kernel_size", each, least=1) for each in sizes)


def per_axis(name: str, value: object, rank: int) -> tuple[Any, ...]:
    return checks.per_axis(name, frozen(value), rank, "axes in kernel_size")


def steps(name: str, value: object, rank: int) -> tuple[int, ...]:
    """Returns a stride or dilation for each axis. As in Flax, None means 1."""
    entries = per_axis(name, 1 if value is None else value, rank)
    return tuple(checks.integer(name, each, least=1) for each in entries)


def check_supported(
    precision: object, input_dilation: object, conv_general_dilated: object, rank: int
) -> None:
    """Raises `NotImplementedError` for the Flax options that jaxconv does not have."""
    if max(steps("input_dilation", input_dilation, rank)) > 1:
        raise NotImplementedError(
            f"input_dilation={input_dilation!r} makes a transposed convolution; use "
            f"ConvTranspose with strides={input_dilation!r}, and the same kernel and padding."
        )
    if conv_general_dilated is not lax.conv_general_dilated:
        raise NotImplementedError(
            f"conv_general_dilated={conv_general_dilated!r} would replace jaxconv.conv; leave "
            "it out, and choose with implementation= and numerics=."
        )
    pair = precision if isinstance(precision, list | tuple) else (precision,)
    if precision is not None and not all(each in _FULL_PRECISION for each in pair):
        raise NotImplementedError(
            f"precision={precision!r} lets the backend choose how to round; leave it out for full "
            "precision, or name a format with numerics=jaxconv.Numerics(operands='tf32')."
        )
