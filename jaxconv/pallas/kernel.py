"""The convolution kernel for Hopper: the tiles of a thread block, and steps 4 to 8 on them.

Without a norm a block has one tile. With one, it sums all the channels of its pixels a tile at a
time, and keeps them in shared memory until the sum of squares is known.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxconv.numerics import epilogue, norm
from jaxconv.pallas import fragments, products
from jaxconv.pallas.config import TileConfig
from jaxconv.pallas.fragments import Ref
from jaxconv.pallas.products import Tile
from jaxconv.pallas.target import Interpreter
from jaxconv.spec.conv import ConvSpec, Operands


def _parts(config: TileConfig) -> range:
    """A tile is finished a few channels at a time, so that the temporaries fit in registers."""
    return range(0, config.out_channels, config.store_channels)


def _after_step_five(tile: Tile) -> Iterator[tuple[int, jax.Array]]:
    """Each part's first channel in the tile, and its values."""
    inputs, scratch, config = tile.inputs, tile.scratch, tile.config
    if inputs.residual is not None:
        source = tile.of(inputs.residual, 0, config.out_channels)
        fragments.copy_in(source, scratch["residual"], scratch["residual_ready"])
    total = tile.sum_products()
    if inputs.residual is not None:
        plgpu.barrier_wait(scratch["residual_ready"])
    for first in _parts(config):
        channels = slice(first, first + config.store_channels)
        sums, bias, residual = total[:, channels], None, None
        if inputs.bias is not None:
            bias = fragments.for_each_row(inputs.bias, tile.channel + first, sums.shape)
        if inputs.residual is not None:
            buffer = scratch["residual"]
            residual = fragments.load_rows(buffer, config.pixels, channels, tile.interpreted)
        yield first, epilogue.add(sums, bias, residual, tile.spec)


def _store(tile: Tile, first: int, value: jax.Array, y: Ref) -> None:
    buffer = tile.scratch["result"].at[first // tile.config.store_channels]
    fragments.store_rows(buffer, epilogue.store(value, tile.spec.numerics), tile.interpreted)
    fragments.copy_out(buffer, tile.of(y, first, tile.config.store_channels))


def _plain_block(tile: Tile, y: Ref) -> None:
    for first, z in _after_step_five(tile):
        _store(tile, first, epilogue.activate(z, tile.spec.activation), y)
    plgpu.wait_smem_to_gmem(0)


def _normalising_block(block: Tile, y: Ref, prenorm: Ref | None = None) -> None:
    config, spec, stash = block.config, block.spec, block.scratch.get("stash")
    assert spec.norm is not None
    offsets = range(0, config.tiles * config.out_channels, config.out_channels)
    tiles = {at: dataclasses.replace(block, channel=block.channel + at) for at in offsets}
    held, squares = {}, None
    for offset, tile in tiles.items():
        for first, z in _after_step_five(tile):
            squares = (z * z).sum(1) if squares is None else squares + (z * z).sum(1)
            if prenorm is not None:
                _store(tile, first, z, prenorm)
            if stash is None:
                held[first] = z
            else:
                stash[:, pl.ds(offset + first, config.store_channels)] = z
        plgpu.commit_smem()  # The next tile's residual overwrites this one's.
        plgpu.wait_smem_to_gmem(0)
    assert squares is not None
    scale = norm.inverse_root(squares, spec.norm)
    for offset, tile in tiles.items():
        for first in _parts(config):
            channels = pl.ds(offset + first, config.store_channels)
            z = held[first] if stash is None else stash[:, channels]
            gamma = fragments.for_each_row(block.inputs.gamma, offset + first, z.shape)
            value = z * lax.broadcast_in_dim(scale, z.shape, (0,)) * gamma.astype(z.dtype)
            _store(tile, first, epilogue.activate(value, spec.activation), y)
        plgpu.wait_smem_to_gmem(0)


def _scratch(spec: ConvSpec, config: TileConfig, w_dtype: Any) -> dict[str, Any]:
    pixels = (config.rows, config.columns)
    result = (len(_parts(config)), *pixels, config.store_channels)
    scratch = products.scratch(spec, config, w_dtype)
    scratch["result"] = fragments.plain_buffer(result, spec.numerics.out_dtype)
    if dtype := spec.residual_dtype:
        scratch["residual"] = fragments.plain_buffer((*pixels, config.out_channels), dtype)
        scratch["residual_ready"] = plgpu.Barrier()
    if config.tiles > 1:
        shape = (config.pixels, config.tiles * config.out_channels)
        scratch["stash"] = fragments.swizzled_buffer(shape, "float32", config.store_channels)
    return scratch


def conv(
    operands: Operands, spec: ConvSpec, config: TileConfig, interpreter: Interpreter | None
) -> list[jax.Array]:
    """Runs a 3-D, channels-last `spec` on arrays that the copy engine can address.

    w is (taps, Cin, Cout).
    """
    names, shape = spec.operand_names, spec.geometry.y_shape
    sizes = (1, 1, config.rows, config.columns, config.tiles * config.out_channels)
    grid = tuple(map(pl.cdiv, shape, sizes))

    def jaxconv_conv(*refs: Ref, **scratch: Ref) -> None:
        inputs = Operands(**dict(zip(names, refs, strict=False)))
        place = fragments.unravel(lax.axis_index("block"), grid)
        starts = (index * size for index, size in zip(place, sizes, strict=True))
        tile = Tile(spec, config, interpreter is not None, inputs, scratch, *starts)
        (_normalising_block if spec.norm else _plain_block)(tile, *refs[len(names) :])

    return fragments.launch(
        jaxconv_conv,
        [getattr(operands, name) for name in names],
        [jax.ShapeDtypeStruct(shape, jnp.dtype(spec.numerics.out_dtype))] * spec.results,
        _scratch(spec, config, operands.w.dtype),
        math.prod(grid),
        interpreter,
    )
