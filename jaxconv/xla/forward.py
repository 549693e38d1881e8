"""The whole contract in pure JAX, one tile at a time."""

import functools

import jax
from jax import lax

from jaxconv.numerics import epilogue, noise, rounding
from jaxconv.spec.conv import ConvSpec
from jaxconv.spec.plan import Plan, workspace_error
from jaxconv.xla import storage, tiles, workspace
from jaxconv.xla.method import Strategy


def limit_for(spec: ConvSpec, strategy: Strategy) -> int:
    limit = strategy.default_workspace if spec.workspace_limit is None else spec.workspace_limit
    return min(limit, workspace.LARGEST)


def _staging_bytes(spec: ConvSpec) -> int:
    return storage.blank_bytes(spec.out_shape, spec.numerics.out_dtype)


def _tile(spec: ConvSpec, platform: str, strategy: Strategy) -> tuple[int, ...]:
    method = strategy.forward(spec, platform)
    limit = limit_for(spec, strategy)
    if spec.workspace_limit is not None:
        limit -= _staging_bytes(spec)
    return workspace.choose_tile(spec.geometry, method, limit, split_channels=True)


def plan(spec: ConvSpec, platform: str, strategy: Strategy) -> Plan:
    """Raises ValueError if the caller's workspace limit cannot be met."""
    method = strategy.forward(spec, platform)
    if spec.geometry.batch == 0:
        return Plan(method.lowering.name, spec.geometry.y_shape, 0)
    tile = _tile(spec, platform, strategy)
    needed = workspace.tile_bytes(spec.geometry, tile, method) + _staging_bytes(spec)
    if spec.workspace_limit is not None and needed > spec.workspace_limit:
        raise workspace_error(spec.workspace_limit, needed, "the smallest tile needs more")
    return Plan(method.lowering.name, tile, needed)


def conv(
    x: jax.Array,
    w: jax.Array,
    bias: jax.Array | None,
    residual: jax.Array | None,
    key: jax.Array | None,
    spec: ConvSpec,
    platform: str,
    strategy: Strategy,
) -> jax.Array:
    geometry, method = spec.geometry, strategy.forward(spec, platform)
    tile = _tile(spec, platform, strategy)
    x_format, w_format = spec.numerics.operands
    data_axes = spec.layout.data_axes(x.ndim)
    weight_axes = spec.weight_layout.weight_axes(w.ndim)

    def channel_block(channels: tiles.Box, y: jax.Array) -> jax.Array:
        (first,), (count,) = channels.starts, channels.sizes
        take = functools.partial(lax.dynamic_slice_in_dim, slice_size=count, axis=weight_axes[-1])
        block = storage.read(take, w, first).transpose(weight_axes)
        # Barriers here and below keep XLA from merging a layout change, a cast or the epilogue
        # into the sum, where it would pick another kernel or move a rounding.
        block = rounding.round_operand(block, w_format, method.operand_dtype)
        block = lax.optimization_barrier(method.lowering.prepare(block))
        block_bias = None if bias is None else channels.of(bias)

        def one_tile(positions: tiles.Box, y: jax.Array) -> jax.Array:
            window = tiles.read_window(x, positions, geometry, spec.layout)
            window = rounding.round_operand(window, x_format, method.operand_dtype)
            part = tiles.tile_geometry(geometry, positions.sizes).replace(out_channels=count)
            total = lax.optimization_barrier(method.lowering.run(window, block, part, method))
            box = positions + channels
            stored = box.stored(spec.layout)
            index = noise.flat_index(spec.out_shape, stored.starts, stored.sizes)
            result = epilogue.apply(
                total,
                None if block_bias is None else lax.broadcast(block_bias, positions.sizes),
                None if residual is None else tiles.read(residual, box, spec.layout),
                spec,
                None if key is None else noise.at(key, index.transpose(data_axes)),
            )
            return tiles.write(y, result, box, spec.layout)

        return tiles.for_each_box(geometry.y_shape[:-1], tile[:-1], one_tile, y)

    y = storage.blank(spec.out_shape, spec.numerics.out_dtype)
    y = tiles.for_each_box(geometry.y_shape[-1:], tile[-1:], channel_block, y)
    return y.view(spec.numerics.out_dtype)
