"""Rules for primitives that only move values. XLA would flush a narrow type's on the way."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray

from jaxconv.numerics.arithmetic import Arrays
from jaxconv.transforms.portable.step import NotPortableError, Rule, Step, is_float

# These are right as they are.
UNCHANGED = (
    *("bitcast_convert_type", "complex", "conj", "copy", "custom_lin", "device_put", "empty"),
    *("imag", "is_finite", "layout_constraint", "name", "nextafter", "optimization_barrier"),
    *("pvary", "real", "reshard", "sharding_constraint", "stop_gradient"),
)
_MOVES = (
    *("all_gather", "all_gather_invariant", "all_to_all", "broadcast_in_dim", "concatenate"),
    *("dynamic_slice", "dynamic_update_slice", "pad", "pbroadcast", "ppermute", "reshape", "rev"),
    *("select_n", "slice", "split", "squeeze", "stack", "tile", "transpose", "unstack"),
)
_SCATTERS: dict[str, Callable[..., jax.Array]] = {
    "scatter-add": lax.scatter_add,
    "scatter-max": lax.scatter_max,
    "scatter-min": lax.scatter_min,
}


def _is_narrow(array: Any) -> bool:
    return is_float(array) and array.dtype.itemsize < 4


def as_bits(array: jax.Array) -> jax.Array:
    """Returns floats narrower than float32 as integers, and any other array as it is."""
    if not _is_narrow(array):
        return array
    return lax.bitcast_convert_type(array, f"uint{jnp.finfo(array.dtype).bits}")


def from_bits(array: jax.Array, result: ShapedArray) -> jax.Array:
    return lax.bitcast_convert_type(array, result.dtype) if _is_narrow(result) else array


def _scatter_options(step: Step) -> dict[str, Any]:
    names = ("dimension_numbers", "indices_are_sorted", "unique_indices", "mode")
    return {name: step.params[name] for name in names}


def bind_retyped(step: Step, *operands: jax.Array) -> jax.Array:
    """Applies the primitive to operands of other types. A scatter holds a jaxpr of the old ones."""
    if step.name not in _SCATTERS:
        return step.bind(*operands)
    return _SCATTERS[step.name](*operands, **_scatter_options(step))


def _move(step: Step, *operands: jax.Array) -> Arrays:
    moved = jax.tree.leaves(step.bind(*map(as_bits, operands)))
    return list(map(from_bits, moved, step.results))


def _gather(step: Step, x: jax.Array, indices: jax.Array) -> jax.Array:
    fill = step.params["fill_value"]
    if fill is not None and _is_narrow(x):
        fill = np.array(fill, x.dtype).view(as_bits(x).dtype).item()
    return from_bits(step.bind(as_bits(x), indices, fill_value=fill), step.results[0])


def _scatter(step: Step, x: jax.Array, indices: jax.Array, updates: jax.Array) -> jax.Array:
    """Where indices repeat, the last update wins. A GPU would keep any one of them."""
    x, updates, options = as_bits(x), as_bits(updates), _scatter_options(step)
    if step.params["update_jaxpr"] is not None and step.params["update_jaxpr"].eqns:
        raise NotPortableError("it applies a function of its own")
    if options["unique_indices"] or updates.size == 0:
        return from_bits(lax.scatter(x, indices, updates, **options), step.results[0])
    numbers = jnp.arange(updates.size).reshape(updates.shape)
    last = lax.scatter_max(jnp.full_like(x, -1, numbers.dtype), indices, numbers, **options)
    return from_bits(jnp.where(last < 0, x, updates.ravel()[last]), step.results[0])


RULES: dict[str, Rule] = {**dict.fromkeys(_MOVES, _move), "gather": _gather, "scatter": _scatter}
