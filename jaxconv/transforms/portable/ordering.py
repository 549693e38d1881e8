"""Rules for comparisons, extremes and sorting. They compare integers, which nothing flushes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv.numerics import bits
from jaxconv.numerics.arithmetic import Arrays
from jaxconv.transforms.portable import moves
from jaxconv.transforms.portable.elementwise import require_real, widened
from jaxconv.transforms.portable.step import Rule, Step, is_float


def _ordered(x: jax.Array, nan_is_high: bool) -> jax.Array:
    """Returns integers that sort as the values do, with -0 below +0, and NaN at one end."""
    require_real(x)
    raw = bits.of(widened(x))
    limits = np.iinfo(raw.dtype)
    nan = limits.max if nan_is_high else limits.min
    return jnp.where(bits.is_nan(raw), nan, jnp.where(raw < 0, raw ^ limits.max, raw))


def ranks(x: jax.Array, nan_is_high: bool = True) -> jax.Array:
    """As `_ordered`, with the two zeros equal."""
    ordered = _ordered(x, nan_is_high)
    return jnp.where(ordered == -1, 0, ordered)


def _values(ordered: jax.Array, nan_is_high: bool, dtype: str) -> jax.Array:
    """Undoes `_ordered`. The integer that an empty maximum or minimum gives becomes an infinity."""
    limits, infinity = np.iinfo(ordered.dtype), bits.constant(np.inf, ordered.dtype)
    held = jnp.clip(ordered, ~infinity, infinity)
    is_nan = ordered == (limits.max if nan_is_high else limits.min)
    raw = jnp.where(is_nan, limits.max, jnp.where(held < 0, held ^ limits.max, held))
    return bits.recast(bits.to_float(raw), dtype)


def _compare(step: Step, a: jax.Array, b: jax.Array) -> jax.Array:
    result, has_nan = step.bind(ranks(a), ranks(b)), _is_nan(a) | _is_nan(b)
    return result | has_nan if step.name == "ne" else result & ~has_nan


def _is_nan(x: jax.Array) -> jax.Array:
    return bits.is_nan(widened(x))


def _extreme(step: Step, *operands: jax.Array) -> jax.Array:
    """The rule for a maximum or a minimum of any shape. A NaN wins."""
    is_max = "max" in step.name
    ordered = (_ordered(each, is_max) if is_float(each) else each for each in operands)
    return _values(moves.bind_retyped(step, *ordered), is_max, step.dtype)


def _clamp(step: Step, low: jax.Array, x: jax.Array, high: jax.Array) -> jax.Array:
    held = step.bind(*(_ordered(each, True) for each in (low, x, high)))
    has_nan = _is_nan(low) | _is_nan(x) | _is_nan(high)
    return _values(jnp.where(has_nan, np.iinfo(held.dtype).max, held), True, step.dtype)


def _index_of_extreme(step: Step, x: jax.Array) -> jax.Array:
    return step.bind(ranks(x, step.name == "argmax"))


def _top_k(step: Step, x: jax.Array) -> Arrays:
    ordered, indices = step.bind(_ordered(x, True))
    return _values(ordered, True, step.dtype), indices


def _sort(step: Step, *operands: jax.Array) -> Arrays:
    keys = [ranks(each) if is_float(each) else each for each in operands[: step.params["num_keys"]]]
    moved = step.bind(*keys, *map(moves.as_bits, operands), is_stable=True)[len(keys) :]
    return list(map(moves.from_bits, moved, step.results))


def _select_and_gather(step: Step, tangents: jax.Array, x: jax.Array) -> jax.Array:
    """The rule for the tangent of pooling: that of each window's first extreme."""
    params, is_max = step.params, step.params["select_prim"] is lax.ge_p

    def first_best(a: Arrays, b: Arrays) -> Arrays:
        return tuple(
            map(functools.partial(lax.select, params["select_prim"].bind(a[0], b[0])), a, b)
        )

    pair = ranks(x, is_max), bits.of(widened(tangents))
    limits = np.iinfo(pair[0].dtype)
    empty = pair[0].dtype.type(limits.min if is_max else limits.max), pair[1].dtype.type(0)
    names = ("window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation")
    chosen = lax.reduce_window(pair, empty, first_best, *(params[n] for n in names))
    return bits.recast(bits.to_float(chosen[1]), step.dtype)


_EXTREMES = ("{}", "reduce_{}", "cum{}", "reduce_window_{}", "scatter-{}", "p{}")
RULES: dict[str, Rule] = {
    **dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge"), _compare),
    **{name.format(side): _extreme for name in _EXTREMES for side in ("max", "min")},
    **dict.fromkeys(("argmax", "argmin"), _index_of_extreme),
    "clamp": _clamp,
    "top_k": _top_k,
    "sort": _sort,
    "select_and_gather_add": _select_and_gather,
}
