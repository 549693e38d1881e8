"""`accumulate="exact"`: the true sum, rounded once. docs/numerics.md explains why it is exact."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv.numerics import bits, rounding
from jaxconv.spec import formats
from jaxconv.spec.contract import ContractSpec
from jaxconv.sums import digits, limbs, planes
from jaxconv.sums.blocks import Block
from jaxconv.sums.digits import Range
from jaxconv.sums.summer import Fold, Summer, dot, portable_operand

type _State = tuple[jax.Array, jax.Array]  # The limbs, and which sums have met +inf or -inf.


def summer(spec: ContractSpec, platform: str) -> Summer:
    kind = planes.choose(spec, platform)
    wide, mesh_axes = spec.epilogue_dtype, spec.across.mesh_axes
    spare = limbs.headroom(spec.sum.terms * spec.across.devices)
    rounds_to = spec.numerics.round_sum or spec.numerics.accumulator
    group_digits = kind.group * kind.w_digits
    x_most, w_most = (max(digits.most_digits(name), group_digits) for name in spec.operand_formats)
    may_overflow = (
        kind.dtype != "int8" or spec.sum.terms * min(x_most, w_most) > 3 * kind.most_terms // 2
    )

    def limb_count[T: (int, jax.Array)](x_digits: T, w_digits: T) -> T:
        return limbs.rounded_up(x_digits + w_digits + kind.reach + spare, wide)

    def on_values[T](function: Callable[..., T]) -> Callable[[Block, Block, T], T]:
        return lambda x, w, carry: function(
            x, portable_operand(x, spec, 0), w, portable_operand(w, spec, 1), carry
        )

    def stacked_dot(x: Block, w: Block, rights: jax.Array, dtype: str) -> Callable[..., jax.Array]:
        """Returns a function for the dot with each of `rights`, stacked to need no transpose."""
        own = set(w.labels) - set(x.labels)
        (w_labels, w_axis), (labels, axis) = (
            _with_stack(each, own) for each in (w.labels, spec.sum.y)
        )
        right = lax.optimization_barrier(jax.vmap(w.unfold, out_axes=w_axis)(rights))
        return lambda left: jnp.moveaxis(
            dot(x.unfold(left), x.labels, right, w_labels, labels, dtype), axis, 0
        )

    def total(
        fold: Fold, shape: tuple[int, ...], scratch: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        x_range, w_range = fold(
            on_values(lambda _, x, __, w, both: (both[0].including(x), both[1].including(w))),
            (Range.empty(), Range.empty()),
        )
        if mesh_axes:  # With the same units everywhere, the devices' limbs can be added.
            x_range, w_range = x_range.over(mesh_axes), w_range.over(mesh_axes)

        def add_chunk(
            x: Block, x_values: jax.Array, w: Block, w_values: jax.Array, state: _State
        ) -> _State:
            def add_group(size: int, j: jax.Array, scratch: jax.Array) -> jax.Array:
                first = kind.w_digits * size * j
                units = w_range.low + 8 * (first + kind.w_digits * lax.iota(np.int32, size))
                with kind.arithmetic():
                    rights = jax.vmap(lambda unit: kind.cut(w_values, unit, kind.w_digits))(units)
                    dot_with = stacked_dot(x, w, rights, kind.sum_dtype)

                def add_plane(i: jax.Array, scratch: jax.Array) -> jax.Array:
                    digit = kind.x_digits * i
                    with kind.arithmetic():
                        sums = dot_with(kind.cut(x_values, x_range.low + 8 * digit, kind.x_digits))
                        parts = kind.limbs(jnp.broadcast_to(sums, (size, *shape)))
                    return limbs.add(scratch, parts, first + digit, spare if may_overflow else 0)

                x_planes = -(-x_range.digits // kind.x_digits)
                return lax.fori_loop(np.int32(0), x_planes, add_plane, scratch)

            def add_class(i: jax.Array, reached: jax.Array) -> jax.Array:
                left, right = _class_bits(x_values, x.present), _class_bits(w_values, w.present)
                partners = jnp.stack([right >> (i ^ 2), right >> (i ^ 3)]) & 1
                return reached | (stacked_dot(x, w, partners, "int32")((left >> i) & 1) > 0)

            classes = jnp.where(x_range.has_special | w_range.has_special, np.int8(4), np.int8(0))
            w_planes = -(-w_range.digits // kind.w_digits)
            groups = w_planes // kind.group
            scratch = lax.fori_loop(np.int32(0), groups, partial(add_group, kind.group), state[0])
            scratch = lax.fori_loop(groups * kind.group, w_planes, partial(add_group, 1), scratch)
            return scratch, lax.fori_loop(np.int8(0), classes, add_class, state[1])

        count = limb_count(x_range.digits, w_range.digits)
        state = limbs.clear(scratch, count), jnp.zeros((2, *shape), bool)
        scratch, (up, down) = fold(on_values(add_chunk), state)
        if mesh_axes:
            scratch = limbs.add_over(scratch, count, mesh_axes)
            up, down = lax.pmax(jnp.stack([up, down]).astype(np.int8), mesh_axes) > 0
        exponent, to_odd = x_range.low + w_range.low, not formats.fits(wide, rounds_to)
        finite = rounding.round_to(
            limbs.to_float(scratch, count, exponent, wide, to_odd=to_odd), rounds_to
        )
        special = jnp.where(up & down, np.nan, jnp.where(up, np.inf, -np.inf)).astype(wide)
        return jnp.where(up | down, special, finite), scratch

    most_limbs, term_bytes = limb_count(x_most, w_most), 3 + 3 * formats.itemsize(kind.dtype)
    return Summer(
        kind.name,
        total,
        (term_bytes, term_bytes * kind.group),
        4 * (most_limbs + 3 * (group_digits + kind.reach) + spare) + 12 * formats.itemsize(wide),
        kind.most_terms,
        lambda shape: jnp.zeros((most_limbs, *shape), np.int32),
        cpu_tile_bytes=2**27,
    )


def _with_stack(labels: tuple[str, ...], own: set[str]) -> tuple[tuple[str, ...], int]:
    axis = next((i for i, label in enumerate(labels) if label in own), len(labels))
    return (*labels[:axis], "stack", *labels[axis:]), axis


def _class_bits(values: jax.Array, present: jax.Array) -> jax.Array:
    """Returns bits 0 to 3: +inf or NaN, -inf or NaN, not below zero, not above zero.

    Bit i of one factor and bit i ^ 2 of the other make a product that is +inf or NaN. With bit
    i ^ 3 it is -inf or NaN. A sum that has both kinds is NaN.
    """
    unsigned = bits.is_nan(values) | (bits.magnitude(values) == 0)
    sides = jnp.where(unsigned, 3, jnp.where(bits.of(values) < 0, 2, 1))
    code = (sides << 2) | jnp.where(bits.is_finite(values), 0, sides)
    return jnp.where(present, code, 0).astype(np.int8)
