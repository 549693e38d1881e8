"""The convolution kernel's main loop: an implicit GEMM for one tile.

It sums over taps, then over input channels, in that one order. Each step copies a window of x and
a slice of w into shared memory, several steps ahead. The copy engine fills whatever lies outside x
with zeros, which is the padding.

Windows start at any pixel, but wgmma reads shared memory only in tiles that start at multiples of
eight. So x goes through registers, where float32 input is also rounded.
"""

import dataclasses
import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxconv.pallas import fragments
from jaxconv.pallas.config import TileConfig
from jaxconv.pallas.fragments import Ref, unravel
from jaxconv.spec.conv import ConvSpec, Operands
from jaxconv.spec.geometry import Axis


def scratch(spec: ConvSpec, config: TileConfig, w_dtype: Any) -> dict[str, Any]:
    window = (config.copy_rows, config.copy_columns * config.pitch, config.copy_channels)
    weights = (config.stages, config.in_channels, config.out_channels)
    arrivals = config.windows * config.copies + 1
    return {
        "windows": fragments.plain_buffer(
            (config.stages, config.windows, config.copies, *window), spec.x_dtype
        ),
        "weights": fragments.swizzled_buffer(weights, w_dtype, config.weight_swizzle_channels),
        "ready": plgpu.Barrier(num_arrivals=arrivals, num_barriers=config.stages),
    }


@dataclasses.dataclass(frozen=True)
class Tile:
    """Where one tile of the output is, and the steps that sum it."""

    spec: ConvSpec
    config: TileConfig
    interpreted: bool
    inputs: Operands
    scratch: dict[str, Ref]
    item: jax.Array
    frame: jax.Array
    row: jax.Array
    column: jax.Array
    channel: jax.Array

    @property
    def channel_steps(self) -> int:
        return pl.cdiv(self.spec.geometry.in_channels, self.config.in_channels)

    def of(self, array: Ref, first: int, count: int) -> Ref:
        """Some of the tile's channels, in an array of the output's shape."""
        return array.at[
            self.item,
            self.frame,
            pl.ds(self.row, self.config.rows),
            pl.ds(self.column, self.config.columns),
            pl.ds(self.channel + first, count),
        ]

    def fetch(self, step: jax.Array) -> None:
        config, geometry = self.config, self.spec.geometry
        slot = lax.rem(step, np.int32(config.stages))
        tap, channel_step = unravel(step, (geometry.taps, self.channel_steps))
        taps, channel = unravel(tap, geometry.w_shape[:3]), channel_step * config.in_channels

        @pl.loop(np.int32(0), np.int32(config.copies))
        def _(index: jax.Array) -> None:
            self.fetch_pixels(slot, index, taps, channel)

        fragments.copy_in(
            self.inputs.w.at[
                tap, pl.ds(channel, config.in_channels), pl.ds(self.channel, config.out_channels)
            ],
            self.scratch["weights"].at[slot],
            self.scratch["ready"].at[slot],
        )

    def fetch_pixels(
        self, slot: jax.Array, index: jax.Array, taps: list[jax.Array], first_channel: jax.Array
    ) -> None:
        """One of the copies that make up a step's window."""
        config, axes = self.config, self.spec.geometry.axes
        grid = (config.rows // config.copy_rows, config.columns // config.copy_columns)
        down, across = unravel(index, grid)
        outputs = (
            self.frame,
            self.row + down * config.copy_rows,
            self.column + across * config.copy_columns,
        )
        starts = [
            output * axis.stride + tap * axis.dilation - axis.low
            for axis, output, tap in zip(axes, outputs, taps, strict=True)
        ]

        def copy(source: Ref, starts: list[jax.Array], window: int) -> None:
            slices, channel = [], first_channel
            for axis, size, start, extent in zip(
                axes, source.shape[1:-1], starts, config.copy_extents, strict=True
            ):
                if extent == 1:
                    part = dataclasses.replace(axis, size=size)
                    start, channel = _single_index(start, channel, part, source.shape[-1])
                slices.append(pl.ds(start, extent))
            fragments.copy_in(
                source.at[self.item, *slices, pl.ds(channel, config.copy_channels)],
                self.scratch["windows"].at[slot, window, pl.ds(index, 1)],
                self.scratch["ready"].at[slot],
            )

        from_x = functools.partial(copy, self.inputs.x, starts, 0)
        if (time := config.time_axis) is None:
            from_x()
            return
        earlier = [*starts[:time], starts[time] + axes[time].low, *starts[time + 1 :]]
        from_history = functools.partial(copy, self.inputs.history, earlier, config.windows - 1)
        if config.windows == 1:
            lax.cond(starts[time] < 0, from_history, from_x)
        else:  # Each holds zeros where the other has data.
            from_x()
            from_history()

    def sum_products(self) -> jax.Array:
        config, weights = self.config, self.scratch["weights"]
        steps = self.spec.geometry.taps * self.channel_steps

        def window(slot: jax.Array, index: int) -> jax.Array:
            buffer, used = self.scratch["windows"].at[slot, index], slice(0, config.in_channels)
            return fragments.load_rows(buffer, config.pixels, used, self.interpreted)

        def main_loop(total: Ref) -> jax.Array:
            pl.loop(np.int32(0), np.int32(min(config.stages, steps)))(self.fetch)

            @pl.loop(np.int32(0), np.int32(steps))
            def _(step: jax.Array) -> None:
                slot = lax.rem(step, np.int32(config.stages))
                plgpu.barrier_wait(self.scratch["ready"].at[slot])
                parts = (window(slot, index) for index in range(config.windows))
                pixels = functools.reduce(operator.add, parts)
                if pixels.dtype != weights.dtype:
                    pixels = pixels.astype(jnp.float32).astype(weights.dtype)
                fragments.multiply(total, pixels, weights.at[slot], self.interpreted)
                plgpu.commit_smem()  # Orders the reads above before the copy engine's writes.
                pl.when(step + config.stages < steps)(lambda: self.fetch(step + config.stages))

            return total[...]

        return pl.run_scoped(
            main_loop, plgpu.ACC((config.pixels, config.out_channels), jnp.float32)
        )


def _single_index(
    index: jax.Array, channel: jax.Array, axis: Axis, channels: int
) -> tuple[jax.Array, jax.Array]:
    """Pads an axis that a copy takes one element of.

    Mosaic drops an axis of size 1 from a copy, index and all, so an index outside it would read
    real data. Zeros are fetched from past the last channel instead.
    """
    nearest = jnp.minimum(jnp.maximum(index, 0), axis.size - 1)
    if axis.mode == "replicate":
        return nearest, channel
    return nearest, jnp.where(index == nearest, channel, channels)
