"""`accumulate="fast"` and integers: one dot for each chunk of terms, in the hardware's order."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv.numerics import epilogue, rounding
from jaxconv.spec import formats
from jaxconv.spec.contract import ContractSpec
from jaxconv.spec.numerics import first_rounding
from jaxconv.sums.blocks import Block
from jaxconv.sums.summer import Fold, Summer, dot
from jaxconv.xla import hardware

_MOST_INT8_TERMS = 2**17 - 1  # Each product is at most 2**14.


def summer(spec: ContractSpec, platform: str) -> Summer:
    accumulator = spec.numerics.accumulator
    dtype, precision = hardware.dot_arithmetic(spec.operand_formats, accumulator, platform)
    if hardware.follows_lax(spec.numerics, platform):
        precision = lax.Precision(spec.numerics.precision)
    # A GPU's int8 tensor cores saturate, so no dot may be long enough to leave int32's range.
    most_terms = _MOST_INT8_TERMS // (4 if spec.packed_int8 else 1)
    may_saturate = platform != "cpu" and (dtype == "int8" or spec.packed_int8)
    is_chunked = may_saturate and spec.sum.terms > most_terms

    def operand(block: Block, position: int) -> tuple[jax.Array, tuple[str, ...]]:
        if spec.packed_int8:
            lanes = lax.bitcast_convert_type(block.unfold(block.values), np.int8)
            return lanes, (*block.labels, "lane")
        values = block.values.conj() if spec.conjugate[position] else block.values
        values = rounding.round_operand(values, spec.numerics.operands[position], dtype)
        return block.unfold(values), block.labels

    def add_chunk(x: Block, w: Block, total: jax.Array) -> jax.Array:
        own = dot(*operand(x, 0), *operand(w, 1), spec.sum.y, accumulator, precision)
        # The barrier keeps XLA from making the total the tensor cores' own accumulator.
        return total + (lax.optimization_barrier(own) if is_chunked else own)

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
    sizes = (4 * width, 4 * width), 3 * width
    if is_chunked:
        return Summer("several dots", total, *sizes, most_terms)
    return Summer("a dot", total, *sizes, one_dot_bytes=copies * width)


def library_dot(spec: ContractSpec, x: jax.Array, w: jax.Array, platform: str) -> jax.Array | None:
    """Returns the stored sums from a single dot, where a GPU or TPU can do as it does for `lax`."""
    numerics, problem = spec.numerics, spec.sum
    is_plain = not (problem.rules or spec.every or spec.across.mesh_axes or numerics.is_portable)
    if platform == "cpu" or not is_plain or spec.workspace_limit is not None:
        return None
    if numerics.accumulator not in formats.FORMATS or numerics.rounding == "stochastic":
        return None
    arithmetic = hardware.on_accelerator(
        spec.operand_formats, numerics, platform, first_rounding(numerics), may_split=False
    )
    sums_one_operand = ({*problem.x} ^ {*problem.w}) - {*problem.y}
    if sums_one_operand or not (arithmetic.rounded_to or numerics.precision):
        return None
    x, w = map(rounding.round_operand, (x, w), numerics.operands, [arithmetic.operand_dtype] * 2)
    result = arithmetic.rounded_to or numerics.accumulator
    total = dot(x, problem.x, w, problem.w, problem.y, result, arithmetic.precision)
    total = jnp.broadcast_to(total, spec.whole_shape)
    if arithmetic.rounded_to:
        total = total if numerics.precision else lax.optimization_barrier(total)
        return epilogue.store(total.astype(numerics.accumulator), numerics)
    return epilogue.store(rounding.round_to(total, numerics.round_sum), numerics)
