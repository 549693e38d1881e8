"""`accumulate="sequential"`: a loop over the terms, for all the outputs of a tile at once."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxconv.numerics import ieee
from jaxconv.spec import formats, symbolic
from jaxconv.spec.contract import ContractSpec
from jaxconv.sums.blocks import Block
from jaxconv.sums.summer import Fold, Summer, aligned, portable_operand


def summer(spec: ContractSpec, platform: str) -> Summer:
    del platform
    accumulator = spec.numerics.accumulator
    target = accumulator if accumulator in formats.HALF_DTYPES else None

    def add_term(total: jax.Array, term: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        x, x_present, w, w_present = term
        added = ieee.add(total, ieee.multiply(x, w, target), target)
        return jnp.where(x_present & w_present, added, total), None

    def add_chunk(x: Block, w: Block, total: jax.Array) -> jax.Array:
        arrays = [
            aligned(block.unfold(array), block.labels, spec.sum)
            for position, block in enumerate((x, w))
            for array in (portable_operand(block, spec, position), block.present)
        ]
        count = len(spec.sum.summed)
        chunk = jnp.broadcast_shapes(*(array.shape[:count] for array in arrays))
        terms = tuple(
            jnp.broadcast_to(array, chunk + array.shape[count:]).reshape(
                math.prod(chunk), *array.shape[count:]
            )
            for array in arrays
        )
        if not symbolic.surely_at_least(math.prod(chunk), 1):  # A scan needs a step, if no term.
            terms = tuple(jnp.pad(a, [(0, 1)] + [(0, 0)] * (a.ndim - 1)) for a in terms)
        return lax.scan(add_term, total, terms)[0]

    def total[T](fold: Fold, shape: tuple[int, ...], scratch: T) -> tuple[jax.Array, T]:
        own = fold(add_chunk, jnp.zeros(shape, spec.epilogue_dtype))
        # Only a caller's shard_map splits these terms. Each shard is then summed on its own.
        return lax.psum(own, spec.across.mesh_axes), scratch

    width = formats.itemsize(spec.epilogue_dtype)
    return Summer(
        "a loop over the terms", total, (5 * width, 5 * width), 16 * width, cpu_tile_bytes=2**23
    )
