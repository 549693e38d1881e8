"""What kernels share: moving matrices between shared memory and registers, and being launched.

The interpreter cannot give wgmma registers, or reshape a reference. `multiply`, `load_rows` and
`store_rows` are all that differs under it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxconv.pallas.target import Interpreter

Ref = Any


def multiply(total: Ref, pixels: jax.Array, weights: Ref, interpreted: bool) -> None:
    def multiply_and_wait(operand: Any) -> None:
        plgpu.wgmma(total, operand, weights)
        plgpu.wgmma_wait(0)  # Only now may either operand be overwritten.

    def through_memory(buffer: Ref) -> None:
        buffer[...] = pixels
        plgpu.commit_smem()
        multiply_and_wait(buffer)

    if interpreted:
        pl.run_scoped(through_memory, plgpu.SMEM(pixels.shape, pixels.dtype))
    else:
        multiply_and_wait(pixels)


def load_rows(buffer: Ref, rows: int, columns: slice, interpreted: bool) -> jax.Array:
    """Reads some columns of a buffer that is seen as a matrix of this many rows."""
    shape = (rows, buffer.size // rows)
    if interpreted:
        return buffer[...].reshape(shape)[:, columns]
    matrix = buffer.reshape(shape).at[:, columns]
    return plgpu.load(matrix, layout=plgpu.Layout.WGMMA, optimized=False)


def store_rows(buffer: Ref, value: jax.Array, interpreted: bool) -> None:
    if interpreted:
        buffer[...] = value.reshape(buffer.shape)
    elif hasattr(plgpu, "store"):  # From JAX 0.12, assignment refuses bank conflicts.
        plgpu.store(buffer.reshape(value.shape), value, optimized=False)
    else:
        buffer.reshape(value.shape)[...] = value


def for_each_row(vector: Ref, first: Any, shape: tuple[int, ...]) -> jax.Array:
    """A matrix whose every row is the same stretch of a vector in global memory."""
    part = vector.at[pl.ds(first, shape[1])]
    row = plgpu.load(part, layout=plgpu.Layout.WGMMA.reduce(0), optimized=False)
    return lax.broadcast_in_dim(row, shape, (1,))


def copy_in(source: Ref, buffer: Ref, barrier: Ref) -> None:
    """The copy engine fills what lies outside the array with zeros."""
    plgpu.copy_gmem_to_smem(source, buffer, barrier, oob_mode=plgpu.OOBFillMode.ZEROS)


def copy_out(buffer: Ref, destination: Ref) -> None:
    """The copy engine drops what lies outside the array."""
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(buffer, destination)


def plain_buffer(shape: Sequence[int], dtype: Any) -> Any:
    return plgpu.SMEM(tuple(shape), jnp.dtype(dtype), transforms=())


def swizzled_buffer(shape: Sequence[int], dtype: Any, columns: int) -> Any:
    """It is kept in tiles of 8 rows by `columns`."""
    transforms = (
        plgpu.TilingTransform((8, columns)),  # type: ignore[abstract]
        plgpu.SwizzleTransform(columns * jnp.dtype(dtype).itemsize),  # type: ignore[abstract]
    )
    return plgpu.SMEM(tuple(shape), jnp.dtype(dtype), transforms=transforms)


def unravel(index: jax.Array, shape: tuple[int, ...]) -> list[jax.Array]:
    coordinates = []
    for size in reversed(shape):
        coordinates.append(lax.rem(index, np.int32(size)))
        index = lax.div(index, np.int32(size))
    return coordinates[::-1]


def launch(
    body: Callable[..., None],
    arrays: Sequence[jax.Array],
    results: list[jax.ShapeDtypeStruct],
    scratch: dict[str, Any],
    blocks: int,
    interpreter: Interpreter | None,
) -> list[jax.Array]:
    """`body` takes the arrays, the results and the scratch. Its number is the axis "block"."""
    outputs = plgpu.kernel(
        body,
        out_type=results,
        scratch_types=scratch,
        grid=(blocks,),  # CUDA's other two grid axes stop at 65,535.
        grid_names=("block",),
        # Warpgroup semantics has no erf, and cannot infer a layout for untiled buffers.
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        interpret=interpreter and interpreter.params,
    )(*arrays)
    if interpreter:
        interpreter.after_kernel()
    return list(outputs)
