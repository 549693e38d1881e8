"""Building blocks of the kernels: shared-memory buffers, loads, stores, copies and launching.

Pallas's interpreter cannot pass registers to wgmma, or reshape or alias a reference. The functions
that take `interpreted` do the same work another way when it is true.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxconv.pallas.hopper import CONSUMERS
from jaxconv.spec.geometry import Axis
from jaxconv.spec.target import Interpreter

# Pallas has no public types for these.
type Ref = Any  # A reference to memory, a barrier or an accumulator, inside a kernel.
type Allocation = Any  # An entry of a kernel's `scratch_types`, which becomes a `Ref`.
type Operand = Ref | jax.Array  # wgmma reads shared memory or registers.
type Index = int | jax.Array

CLUSTER = "cluster"


def plain_buffer(shape: Sequence[int], dtype: DTypeLike) -> Allocation:
    return plgpu.SMEM(tuple(shape), jnp.dtype(dtype), transforms=())


def _swizzle(columns: int, dtype: DTypeLike) -> plgpu.SwizzleTransform:
    return plgpu.SwizzleTransform(columns * jnp.dtype(dtype).itemsize)  # type: ignore[abstract]


def swizzled_buffer(shape: Sequence[int], dtype: DTypeLike) -> Allocation:
    """Returns a buffer of swizzled rows of 32, 64 or 128 bytes. A copy may start at any row."""
    return plgpu.SMEM(tuple(shape), jnp.dtype(dtype), transforms=(_swizzle(shape[-1], dtype),))


def tiled_buffer(shape: Sequence[int], dtype: DTypeLike, columns: int) -> Allocation:
    """Returns a buffer for wgmma, in swizzled 8 x `columns` tiles. A copy must start at a tile."""
    tiling = plgpu.TilingTransform((8, columns))  # type: ignore[abstract]
    return plgpu.SMEM(tuple(shape), jnp.dtype(dtype), transforms=(tiling, _swizzle(columns, dtype)))


def aliased_buffer(
    copied: Sequence[int], matrix: Sequence[int], dtype: DTypeLike, interpreted: bool
) -> Allocation:
    """Returns two views of the same bytes: a swizzled one to copy into, a tiled one for wgmma.

    `RefUnion` does not promise that one member can read what another wrote.
    """
    window = swizzled_buffer(copied, dtype)
    if interpreted:
        return (window,)
    union = getattr(pl, "RefUnion", None) or plgpu.RefUnion  # It moved in JAX 0.12.
    return union(window, tiled_buffer(matrix, dtype, copied[-1]))


def staging(
    dtype: DTypeLike, interpreted: bool, **shapes: tuple[int, int]
) -> dict[str, Allocation]:
    """Returns the buffers that an interpreted `multiply` needs for its "left" and "right"."""
    buffers = {name: plain_buffer((CONSUMERS, *shape), dtype) for name, shape in shapes.items()}
    return buffers if interpreted else {}


def multiply(total: Ref, left: Operand, right: Operand, staged: dict[str, Ref]) -> None:
    """Starts `total += left @ right`. Neither operand may be overwritten until a `wgmma_wait`."""
    operands = {"left": left, "right": right}
    for name, buffers in staged.items():
        buffer = buffers.at[lax.axis_index("warpgroup")]
        buffer[...], operands[name] = operands[name], buffer
        plgpu.commit_smem()
    plgpu.wgmma(total, *operands.values())


def load_rows(
    buffer: Ref, count: int, rows: pl.Slice, columns: pl.Slice, interpreted: bool
) -> jax.Array:
    """Reads two `pl.ds` slices of a plain buffer that is seen as a matrix of `count` rows."""
    shape = (count, buffer.size // count)
    if interpreted:
        starts = [np.int32(0) + each.start for each in (rows, columns)]
        return lax.dynamic_slice(buffer[...].reshape(shape), starts, (rows.size, columns.size))
    matrix = buffer.reshape(shape).at[rows, columns]
    return plgpu.load(matrix, layout=plgpu.Layout.WGMMA, optimized=False)


def load_matrix(buffer: Ref, interpreted: bool) -> jax.Array:
    """Reads a whole buffer, with its leading axes merged."""
    shape = (buffer.size // buffer.shape[-1], buffer.shape[-1])
    if interpreted:
        return buffer[...].reshape(shape)
    return plgpu.load(buffer.reshape(shape), layout=plgpu.Layout.WGMMA, optimized=False)


def store(array: Ref, value: jax.Array, interpreted: bool) -> None:
    if hasattr(plgpu, "store") and not interpreted:  # From JAX 0.12, `=` refuses bank conflicts.
        plgpu.store(array, value, optimized=False)
    else:
        array[...] = value


def store_rows(buffer: Ref, value: jax.Array, interpreted: bool) -> None:
    if interpreted:
        buffer[...] = value.reshape(buffer.shape)
    else:
        store(buffer.reshape(value.shape), value, interpreted)


def for_each_row(vector: Ref, first: Index, shape: tuple[int, ...]) -> jax.Array:
    """Returns a matrix whose rows all hold one slice of a vector in global memory."""
    part = vector.at[pl.ds(first, shape[1])]
    row = plgpu.load(part, layout=plgpu.Layout.WGMMA.reduce(0), optimized=False)
    return lax.broadcast_in_dim(row, shape, (1,))


def copy_in(source: Ref, buffer: Ref, barrier: Ref, cluster: int = 1) -> None:
    """Starts a copy to shared memory, with zeros out of bounds. A cluster's blocks share it."""
    plgpu.copy_gmem_to_smem(
        source,
        buffer,
        barrier,
        collective_axes=CLUSTER if cluster > 1 else None,
        oob_mode=plgpu.OOBFillMode.ZEROS,
    )


def copy_out(buffer: Ref, destination: Ref) -> None:
    """Starts a copy to global memory, which drops what is out of bounds."""
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(buffer, destination)


def single_index(index: jax.Array, axis: Axis) -> tuple[jax.Array, jax.Array]:
    """Returns a clamped index for a copy of extent 1 on an axis, and whether to read zeros.

    Mosaic drops an axis of size 1 from a copy, index and all, so an index outside it would read
    real data. The caller fetches zeros from past the end of another axis instead.
    """
    nearest = jnp.minimum(jnp.maximum(index, 0), axis.size - 1)
    return nearest, (index != nearest) & (axis.mode != "replicate")


def opaque(index: jax.Array) -> jax.Array:
    """Returns the index behind a barrier, so values derived from it do not stay in registers."""
    return lax.optimization_barrier(index)


def unravel(index: jax.Array, shape: tuple[int, ...]) -> list[jax.Array]:
    coordinates = []
    for size in reversed(shape[1:]):
        coordinates.append(lax.rem(index, np.int32(size)))
        index = lax.div(index, np.int32(size))
    return [index, *coordinates[::-1]]


def launch(
    body: Callable[..., None],
    arrays: Sequence[jax.Array],
    results: list[jax.ShapeDtypeStruct],
    scratch: dict[str, Allocation],
    blocks: int,
    interpreter: Interpreter | None,
    warpgroups: int = 1,
    cluster: int = 1,
) -> list[jax.Array]:
    """Runs `body(*arrays, *results, **scratch)` on a grid whose axis "block" counts clusters."""
    axes: dict[str, Any] = {}
    if warpgroups > 1:
        axes |= {"num_threads": warpgroups, "thread_name": "warpgroup"}
    if cluster > 1:
        axes |= {"cluster": (cluster,), "cluster_names": (CLUSTER,)}
    if interpreter:
        interpreter.before_kernel(*arrays)
    outputs = plgpu.kernel(
        body,
        out_type=results,
        scratch_types=scratch,
        grid=(blocks,),  # CUDA's other two grid axes stop at 65,535.
        grid_names=("block",),
        # Warpgroup semantics has no erf, and cannot infer a layout for untiled buffers.
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        interpret=interpreter and interpreter.params,
        **axes,
    )(*arrays)
    if interpreter:
        interpreter.after_kernel()
    return list(outputs)
