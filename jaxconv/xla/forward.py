"""The forward convolution with its epilogue in pure JAX, one tile at a time."""

import functools

import jax
from jax import lax

from jaxconv.numerics import epilogue, noise, rounding
from jaxconv.spec.conv import ConvSpec, Operands
from jaxconv.spec.plan import Plan
from jaxconv.xla import storage, tiles, untiled, windows, workspace
from jaxconv.xla.method import Strategy


def _outputs(spec: ConvSpec) -> tiles.Outputs:
    return tiles.Outputs(*spec.type_of("y"), spec.results)


def _reserved_bytes(spec: ConvSpec) -> int:
    return spec.reserved_bytes + _outputs(spec).workspace_bytes


def _tile(spec: ConvSpec, platform: str, strategy: Strategy) -> tuple[int, ...]:
    method = strategy.forward(spec, platform)
    if workspace.is_untiled(spec, method, _reserved_bytes(spec)):
        return spec.geometry.y_shape
    limit = workspace.budget(spec.workspace_limit, strategy.default_workspace)
    if spec.workspace_limit is not None:
        limit -= _reserved_bytes(spec)
    return workspace.choose_tile(spec.geometry, method, limit, split_channels=spec.norm is None)


def plan(spec: ConvSpec, platform: str, strategy: Strategy) -> Plan:
    method = strategy.forward(spec, platform)
    if spec.geometry.batch == 0:
        return Plan(method.lowering.name, spec.geometry.y_shape, 0)
    tile = _tile(spec, platform, strategy)
    needed = workspace.tile_bytes(spec.geometry, tile, method) + _reserved_bytes(spec)
    return Plan(method.lowering.name, tile, needed, arithmetic=str(method.arithmetic))


def conv(operands: Operands, spec: ConvSpec, platform: str, strategy: Strategy) -> list[jax.Array]:
    x, w, bias, residual, gamma, _, frequency, key = operands
    geometry, method = spec.geometry, strategy.forward(spec, platform)
    if workspace.is_untiled(spec, method, _reserved_bytes(spec)):
        return untiled.conv(operands, spec, method)
    tile, outputs = _tile(spec, platform, strategy), _outputs(spec)
    x_format, w_format = spec.numerics.operands
    data_axes = spec.layout.data_axes(x.ndim)
    weight_axes = spec.weight_layout.weight_axes(w.ndim)

    def channel_block(channels: tiles.Box, ys: list[jax.Array]) -> list[jax.Array]:
        (first,), (count,) = channels.starts, channels.sizes
        take = functools.partial(lax.dynamic_slice_in_dim, slice_size=count, axis=weight_axes[-1])
        block = storage.read(take, w, first).transpose(weight_axes)
        # Barriers here and below keep XLA from merging a layout change, a cast or the epilogue
        # into the sum, where it would pick another kernel or move a rounding.
        block = rounding.round_operand(block, w_format, method.arithmetic.dtype_of(1))
        block = lax.optimization_barrier(method.lowering.prepare(block))
        block_bias = None if bias is None else channels.of(bias)

        def one_tile(positions: tiles.Box, ys: list[jax.Array]) -> list[jax.Array]:
            window = windows.read_window(x, positions, geometry, spec.layout)
            window = rounding.round_operand(window, x_format, method.arithmetic.dtype_of(0))
            part = windows.tile_geometry(geometry, positions.sizes).replace(out_channels=count)
            total = lax.optimization_barrier(method.run(window, block, part))
            total = total.astype(method.accumulator)
            box = positions + channels
            stored = box.stored(spec.layout)
            index = stored.flat_index(spec.out_shape)
            parts = epilogue.apply(
                total,
                None if block_bias is None else lax.broadcast(block_bias, positions.sizes),
                None if residual is None else stored.of_broadcast(residual).transpose(data_axes),
                gamma,
                (total.ndim - 1,),
                spec,
                None if key is None else noise.at(key, index.transpose(data_axes)),
                None if frequency is None else channels.of(frequency),
            )
            parts = [windows.in_stored_order(each, spec.out_shape, spec.layout) for each in parts]
            return outputs.write(ys, parts, stored)

        return tiles.for_each_box(geometry.y_shape[:-1], tile[:-1], one_tile, ys)

    ys = tiles.for_each_box(geometry.y_shape[-1:], tile[-1:], channel_block, outputs.allocate())
    return outputs.results(ys)
