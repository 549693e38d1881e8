"""Reading Flax's arguments, and refusing those that jaxconv cannot honour."""

import types
from collections.abc import Mapping
from typing import Any

from flax import nnx
from jax import lax

from jaxconv.spec import checks

type Initializer = nnx.Initializer
type Metadata = Mapping[str, Any]

NO_METADATA: Metadata = types.MappingProxyType({})
KERNEL_INIT = nnx.initializers.lecun_normal()
BIAS_INIT = nnx.initializers.zeros_init()
_FULL_PRECISION = (lax.Precision.HIGHEST, "highest", "float32")


def frozen(value: Any) -> Any:
    """With tuples for lists and arrays, because a layer's options are hashed under `jit`."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    return tuple(map(frozen, value)) if isinstance(value, list | tuple) else value


def kernel_size(value: Any) -> tuple[int, ...]:
    sizes = frozen(value)
    sizes = sizes if isinstance(sizes, tuple) else (sizes,)
    if not 1 <= len(sizes) <= 3:
        raise ValueError(f"kernel_size={value!r} has {len(sizes)} axes; pass 1 to 3 sizes.")
    return tuple(checks.integer("kernel_size", each, least=1) for each in sizes)


def per_axis(name: str, value: Any, rank: int) -> tuple[Any, ...]:
    return checks.per_axis(name, frozen(value), rank, "axes in kernel_size")


def steps(name: str, value: Any, rank: int) -> tuple[int, ...]:
    """Strides or dilations, for which Flax reads None as 1."""
    entries = per_axis(name, 1 if value is None else value, rank)
    return tuple(checks.integer(name, each, least=1) for each in entries)


def check_precision(precision: Any) -> None:
    pair = precision if isinstance(precision, list | tuple) else (precision,)
    if precision is not None and not all(each in _FULL_PRECISION for each in pair):
        raise NotImplementedError(
            f"precision={precision!r} lets the backend choose how to round; leave it out for full "
            "precision, or name a format with numerics=jaxconv.Numerics(operands='tf32')."
        )
