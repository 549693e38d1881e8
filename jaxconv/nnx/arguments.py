"""The types of the layers' arguments, and checks that refuse what jaxconv does not support."""

import types
from collections.abc import Mapping
from typing import Any

from flax import nnx
from jax import lax

import jaxconv.lax
from jaxconv.spec import checks

type Metadata = Mapping[str, Any]  # Flax passes it on as keyword arguments.

NO_METADATA: Metadata = types.MappingProxyType({})
KERNEL_INIT = nnx.initializers.lecun_normal()
BIAS_INIT = nnx.initializers.zeros_init()


def frozen(value: object) -> Any:
    """Returns `value` with lists and arrays as tuples, because `jit` hashes a layer's options."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    return tuple(map(frozen, value)) if isinstance(value, list | tuple) else value


def kernel_size(value: object) -> tuple[int, ...]:
    sizes = frozen(value)
    sizes = sizes if isinstance(sizes, tuple) else (sizes,)
    if not sizes:
        raise ValueError(f"kernel_size={value!r} has no axes; pass a size for each.")
    return tuple(checks.integer("kernel_size", each, least=1) for each in sizes)


def per_axis(name: str, value: object, rank: int) -> tuple[Any, ...]:
    return checks.per_axis(name, frozen(value), rank, "axes in kernel_size")


def steps(name: str, value: object, rank: int) -> tuple[int, ...]:
    """Returns a stride or dilation for each axis. As in Flax, None means 1."""
    entries = per_axis(name, 1 if value is None else value, rank)
    return tuple(checks.integer(name, each, least=1) for each in entries)


def check_hook(conv_general_dilated: object) -> None:
    if conv_general_dilated not in (lax.conv_general_dilated, jaxconv.lax.conv_general_dilated):
        raise NotImplementedError(
            f"conv_general_dilated={conv_general_dilated!r} would replace jaxconv.conv; leave "
            "it out, and choose with implementation= and numerics=."
        )
