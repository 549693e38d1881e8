"""`accumulate="fast"` and integers: one dot for each chunk of terms, in the hardware's order."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv.numerics import rounding
from jaxconv.spec import formats
from jaxconv.spec.contract import ContractSpec
from jaxconv.sums.blocks import Block
from jaxconv.sums.summer import Fold, Summer, dot
from jaxconv.xla import hardware


def summer(spec: ContractSpec, platform: str) -> Summer:
    accumulator = spec.numerics.accumulator
    dtype, precision = hardware.dot_arithmetic(spec.operand_formats, accumulator, platform)

    def operand(block: Block, position: int) -> tuple[jax.Array, tuple[str, ...]]:
        if spec.packed_int8:
            lanes = lax.bitcast_convert_type(block.unfold(block.values), np.int8)
            return lanes, (*block.labels, "lane")
        values = block.values.conj() if spec.conjugate[position] else block.values
        values = rounding.round_operand(values, spec.numerics.operands[position], dtype)
        return block.unfold(values), block.labels

    def add_chunk(x: Block, w: Block, total: jax.Array) -> jax.Array:
        return total + dot(*operand(x, 0), *operand(w, 1), spec.sum.y, accumulator, precision)

    def total[T](fold: Fold, shape: tuple[int, ...], scratch: T) -> tuple[jax.Array, T]:
        own = fold(add_chunk, jnp.zeros(shape, accumulator))
        return lax.psum(own, spec.across.mesh_axes), scratch

    width = formats.itemsize(accumulator)
    is_copied = {
        "x": spec.operand_formats[0] != spec.x_dtype or spec.x_dtype != dtype,
        "w": spec.operand_formats[1] != spec.w_dtype or spec.w_dtype != dtype,
        "y": True,  # Whatever the epilogue is, so that it does not change the sums.
    }
    copies = sum(math.prod(spec.type_of(name)[0]) for name in "xwy" if is_copied[name])
    return Summer("a dot", total, (4 * width, 4 * width), 3 * width, one_dot_bytes=copies * width)
