"""The true sum, rounded once. docs/numerics.md gives the argument that every step is exact."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv.numerics import bits, rounding
from jaxconv.spec import formats
from jaxconv.spec.contract import ContractSpec
from jaxconv.sums import digits, limbs
from jaxconv.sums.blocks import Block
from jaxconv.sums.digits import Range
from jaxconv.sums.summer import Fold, Summer, dot, portable_operand

# A product of two digits is at most 2**14, so a dot of this many is at most 2**30.
_MOST_TERMS = 2**16
# A dot takes this many digits of w at once, while there are that many: wide dots are faster.
_GROUP = 4


def summer(spec: ContractSpec, platform: str) -> Summer:
    del platform
    wide, spare = spec.epilogue_dtype, limbs.headroom(spec.sum.terms)
    rounds_to = spec.numerics.round_sum or spec.numerics.accumulator
    x_most, w_most = (max(digits.most_digits(name), _GROUP) for name in spec.operand_formats)
    may_overflow = spec.sum.terms * min(x_most, w_most) > 3 * _MOST_TERMS // 2

    def limb_count(x_digits: Any, w_digits: Any) -> Any:
        return limbs.rounded_up(x_digits + w_digits + spare, wide)

    def on_values(function: Callable[..., Any]) -> Callable[[Block, Block, Any], Any]:
        return lambda x, w, carry: function(
            x, portable_operand(x, spec, 0), w, portable_operand(w, spec, 1), carry
        )

    def stacked_dot(x: Block, w: Block, rights: jax.Array) -> Callable[[jax.Array], jax.Array]:
        """The dot with each of `rights`. They stand beside w's own labels, to spare transposes."""
        own = set(w.labels) - set(x.labels)
        (w_labels, w_axis), (labels, axis) = (
            _with_stack(each, own) for each in (w.labels, spec.sum.y)
        )
        right = lax.optimization_barrier(jax.vmap(w.unfold, out_axes=w_axis)(rights))
        return lambda left: jnp.moveaxis(
            dot(x.unfold(left), x.labels, right, w_labels, labels, "int32"), axis, 0
        )

    def total(fold: Fold, shape: tuple[int, ...], scratch: jax.Array) -> tuple[jax.Array, Any]:
        x_range, w_range = fold(
            on_values(lambda _, x, __, w, both: (both[0].including(x), both[1].including(w))),
            (Range.empty(), Range.empty()),
        )

        def add_chunk(x: Block, x_values: Any, w: Block, w_values: Any, state: Any) -> Any:
            def add_group(size: int, j: jax.Array, scratch: jax.Array) -> jax.Array:
                units = w_range.low + 8 * (size * j + lax.iota(np.int32, size))
                dot_with = stacked_dot(x, w, jax.vmap(digits.digit, (None, 0))(w_values, units))

                def add_digit(i: jax.Array, scratch: jax.Array) -> jax.Array:
                    products = dot_with(digits.digit(x_values, x_range.low + 8 * i))
                    products = jnp.broadcast_to(products, (size, *shape))
                    return limbs.add(scratch, products, i + size * j, spare if may_overflow else 0)

                return lax.fori_loop(np.int32(0), x_range.digits, add_digit, scratch)

            def add_class(i: jax.Array, reached: jax.Array) -> jax.Array:
                left, right = _class_bits(x_values, x.present), _class_bits(w_values, w.present)
                partners = jnp.stack([right >> (i ^ 2), right >> (i ^ 3)]) & 1
                return reached | (stacked_dot(x, w, partners)((left >> i) & 1) > 0)

            classes = jnp.where(x_range.has_special | w_range.has_special, np.int8(4), np.int8(0))
            groups = w_range.digits // _GROUP
            scratch = lax.fori_loop(np.int32(0), groups, partial(add_group, _GROUP), state[0])
            scratch = lax.fori_loop(groups * _GROUP, w_range.digits, partial(add_group, 1), scratch)
            return scratch, lax.fori_loop(np.int8(0), classes, add_class, state[1])

        count = limb_count(x_range.digits, w_range.digits)
        state = limbs.clear(scratch, count), jnp.zeros((2, *shape), bool)
        scratch, (up, down) = fold(on_values(add_chunk), state)
        exponent, to_odd = x_range.low + w_range.low, not formats.fits(wide, rounds_to)
        finite = rounding.round_to(
            limbs.to_float(scratch, count, exponent, wide, to_odd=to_odd), rounds_to
        )
        special = jnp.where(up & down, np.nan, jnp.where(up, np.inf, -np.inf)).astype(wide)
        return jnp.where(up | down, special, finite), scratch

    most_limbs = limb_count(x_most, w_most)
    return Summer(
        "exact dots of 8-bit digits",
        total,
        (6, 6 * _GROUP),
        4 * (most_limbs + 3 * _GROUP + spare) + 12 * formats.itemsize(wide),
        _MOST_TERMS,
        lambda shape: jnp.zeros((most_limbs, *shape), np.int32),
    )


def _with_stack(labels: tuple[str, ...], own: set[str]) -> tuple[tuple[str, ...], int]:
    axis = next((i for i, label in enumerate(labels) if label in own), len(labels))
    return (*labels[:axis], "stack", *labels[axis:]), axis


def _class_bits(values: jax.Array, present: jax.Array) -> jax.Array:
    """Bits 0 to 3: +inf or NaN, -inf or NaN, not below zero, not above zero.

    Bit i of one factor and bit i ^ 2 of the other make a product that is +inf or NaN. With bit
    i ^ 3 it is -inf or NaN. A sum that has both kinds is NaN.
    """
    unsigned = bits.is_nan(values) | (bits.magnitude(values) == 0)
    sides = jnp.where(unsigned, 3, jnp.where(bits.of(values) < 0, 2, 1))
    code = (sides << 2) | jnp.where(bits.is_finite(values), 0, sides)
    return jnp.where(present, code, 0).astype(np.int8)
