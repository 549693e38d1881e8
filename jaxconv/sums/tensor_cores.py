"""`accumulate="h100"` and the other GPUs: a loop over blocks of terms, for a tile of outputs."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv.numerics import ieee, tensor_core
from jaxconv.spec.accumulate.tensor_cores import read_as
from jaxconv.spec.contract import ContractSpec
from jaxconv.spec.numerics import unit_formats, unit_of
from jaxconv.sums.blocks import Block
from jaxconv.sums.slots import BlockedSum
from jaxconv.sums.summer import Fold, Summer, aligned, portable_operand

# The number of the next block, the accumulator, its slice's sum and the sum of the slices.
type _State = tuple[jax.Array, jax.Array, jax.Array, jax.Array]


def summer(spec: ContractSpec, platform: str) -> Summer:
    del platform
    assert isinstance(spec.sum, BlockedSum)
    unit, slots = unit_of(spec.numerics), spec.sum.slots
    names = read_as(unit_formats(spec.numerics))

    def by_lane(block: Block, array: jax.Array) -> jax.Array:
        return aligned(block.unfold(array), block.labels, spec.sum)[0]

    def add_block(x: Block, w: Block, state: _State) -> _State:
        number, accumulator, part, whole = state
        # The barrier keeps XLA from splitting an operand again for every output.
        a, b = lax.optimization_barrier([
            tensor_core.operand(by_lane(block, portable_operand(block, spec, i)), names[i])
            for i, block in enumerate((x, w))
        ])  # fmt: skip
        is_term = by_lane(x, x.present) & by_lane(w, w.present)
        accumulator = tensor_core.add_block(accumulator, a, b, is_term, unit)
        if not slots.has_one_accumulator:
            accumulator, part = _moved(slots.ends_run(number), accumulator, part)
            part, whole = _moved(slots.ends_slice(number), part, whole)
        return number + 1, accumulator, part, whole

    def total[T](fold: Fold, shape: tuple[int, ...], scratch: T) -> tuple[jax.Array, T]:
        zeros = jnp.zeros(shape, np.float32)
        _, accumulator, _, whole = fold(add_block, (jnp.int32(0), zeros, zeros, zeros))
        # Only a caller's shard_map splits these terms. Each shard is then summed on its own.
        own = accumulator if slots.has_one_accumulator else whole
        return lax.psum(own, spec.across.mesh_axes), scratch

    name = f"the tensor cores of {spec.numerics.accumulate!r}, emulated in integers"
    output_bytes = 128 + 20 * slots.lanes
    return Summer(name, total, (40, 40), output_bytes, slots.lanes, cpu_tile_bytes=2**24)


def _moved(condition: jax.Array, source: jax.Array, total: jax.Array) -> tuple[jax.Array, ...]:
    """Returns the two arrays, with the first added to the second and cleared if the flag is set."""
    return jnp.where(condition, 0, source), jnp.where(condition, ieee.add(total, source), total)
