"""The forward kernel's main loop: an implicit GEMM for one tile, for producer and consumers.

The producer copies windows of x and slices of w into two rings. The copy engine fills whatever lies
outside x with zeros, which is the padding. A window has a halo of rows, and serves every H tap.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxconv.pallas import fragments, pipeline
from jaxconv.pallas.fragments import Allocation, Index, Operand, Ref, unravel
from jaxconv.pallas.pipeline import Ring
from jaxconv.pallas.tiling import Tiling
from jaxconv.spec.conv import Operands

# A step's window slot, weight slot and index among the taps that share the window.
type _Position = tuple[jax.Array, jax.Array, Index]


def scratch(tiling: Tiling, interpreted: bool) -> dict[str, Allocation]:
    spec, config, channels = tiling.spec, tiling.config, tiling.in_channels
    (window_slots, weight_slots), copies = tiling.slots, math.prod(tiling.copy_grid)
    shape = (window_slots, tiling.sources, copies, *tiling.copy_shape[1:])
    windows = (fragments.plain_buffer(shape, spec.x_dtype),)
    if config.aliased:
        matrix = (window_slots, tiling.window_rows * config.columns, channels)
        windows = fragments.aliased_buffer(shape, matrix, spec.x_dtype, interpreted)
    weights = (weight_slots, channels, config.out_channels)
    readers = (config.members, config.teams)
    return {
        "windows": windows,
        "staged": fragments.staging(spec.w_dtype, interpreted, left=(config.own_pixels, channels)),
        "weights": fragments.tiled_buffer(weights, spec.w_dtype, channels),
        "window_barriers": pipeline.barriers(window_slots, tiling.sources * copies, *readers),
        "weight_barriers": pipeline.barriers(weight_slots, 1, *readers, config.cluster),
    }


@dataclasses.dataclass(frozen=True)
class Tile:
    """One tile of the output, and the steps that sum it. `turn` counts a block's tiles."""

    tiling: Tiling
    interpreted: bool
    inputs: Operands
    scratch: dict[str, Ref]
    turn: jax.Array
    item: jax.Array
    frame: jax.Array
    row: jax.Array
    column: jax.Array
    channel: jax.Array

    @property
    def rings(self) -> tuple[Ring, Ring]:
        return rings(self.tiling, self.scratch)

    @property
    def team(self) -> jax.Array:
        return lax.rem(self.turn, np.int32(self.tiling.config.teams))

    def fetch(self, window: jax.Array) -> None:
        """Copies in one of the tile's windows, and the weights of the steps that share it."""
        tiling, config, (windows, weights) = self.tiling, self.tiling.config, self.rings
        window = fragments.opaque(window)
        depth, across, block, down = unravel(window * tiling.shared_taps, tiling.step_grid)
        use, channel = self.turn * tiling.windows + window, block * tiling.in_channels
        height, width = tiling.spec.geometry.w_shape[1:3]
        slot, ready = windows.claim(use, self.team)

        @pl.loop(np.int32(0), np.int32(math.prod(tiling.copy_grid)))
        def _pixels(index: jax.Array) -> None:
            buffer = self.scratch["windows"][0].at[slot]
            self._fetch_pixels(buffer, ready, index, (depth, down, across), channel)

        @pl.loop(np.int32(0), np.int32(tiling.shared_taps))
        def _weights(place: jax.Array) -> None:
            source = self.inputs.w.at[
                (depth * height + down + place) * width + across,
                pl.ds(channel, tiling.in_channels),
                pl.ds(self.channel, config.out_channels),
            ]
            slot, ready = weights.claim(
                use * tiling.shared_taps + fragments.opaque(place), self.team
            )
            fragments.copy_in(source, self.scratch["weights"].at[slot], ready, config.cluster)

    def _fetch_pixels(
        self,
        buffer: Ref,
        ready: Ref,
        index: jax.Array,
        taps: Sequence[jax.Array],
        first_channel: jax.Array,
    ) -> None:
        """Starts one of the copies that make up a window."""
        tiling, axes = self.tiling, self.tiling.spec.geometry.axes
        *extents, channels = tiling.copy_shape
        down, across = unravel(index, tiling.copy_grid)
        outputs = (self.frame, self.row + down, self.column + across * tiling.copy_columns)
        starts = [
            output * axis.stride + tap * axis.dilation - axis.low
            for axis, output, tap in zip(axes, outputs, taps, strict=True)
        ]

        def copy(source: Ref, starts: list[jax.Array], part: int) -> None:
            slices, channel = [], first_channel
            for axis, size, start, extent in zip(
                axes, source.shape[1:-1], starts, extents, strict=True
            ):
                if extent == 1:
                    sized = dataclasses.replace(axis, size=size)
                    start, is_zero = fragments.single_index(start, sized)
                    channel = jnp.where(is_zero, source.shape[-1], channel)
                slices.append(pl.ds(start, extent))
            source = source.at[self.item, *slices, pl.ds(channel, channels)]
            fragments.copy_in(source, buffer.at[part, pl.ds(index, 1)], ready)

        from_x = functools.partial(copy, self.inputs.x, starts, 0)
        if (time := tiling.time_axis) is None:
            from_x()
            return
        earlier = [*starts[:time], starts[time] + axes[time].low, *starts[time + 1 :]]
        from_history = functools.partial(copy, self.inputs.history, earlier, tiling.sources - 1)
        if tiling.sources == 1:
            lax.cond(starts[time] < 0, from_history, from_x)
        else:  # Each holds zeros where the other has data.
            from_x()
            from_history()

    def _pixels(self, slot: jax.Array, first: jax.Array) -> Operand:
        """Returns the left operand of a step: a reference if it is aliased, or else registers."""
        tiling, (buffer, *matrix) = self.tiling, self.scratch["windows"]
        rows, channels = pl.ds(first, tiling.config.own_pixels), pl.ds(0, tiling.in_channels)
        count = tiling.window_rows * tiling.config.columns
        if matrix:
            return matrix[0].at[slot, rows]
        parts = (
            fragments.load_rows(buffer.at[slot, part], count, rows, channels, self.interpreted)
            for part in range(tiling.sources)
        )
        pixels, dtype = functools.reduce(operator.add, parts), tiling.spec.w_dtype
        return pixels if pixels.dtype == dtype else pixels.astype(jnp.float32).astype(dtype)

    def sum_products(self, first_pixel: jax.Array) -> list[jax.Array]:
        """Returns one consumer's sums, in parts of `wgmma_channels`."""
        tiling, config, (windows, weights) = self.tiling, self.tiling.config, self.rings
        tap_pixels = tiling.spec.geometry.axes[1].dilation * config.columns
        width, taps, lag = config.wgmma_channels, tiling.shared_taps, int(config.aliased)

        def release(window: jax.Array, weight: jax.Array, place: Index) -> None:
            # Only the first warp signals a cluster's barrier. The fence makes it wait for the rest.
            is_fenced = self.interpreted or not config.aliased or config.cluster > 1
            weights.release(weight, fence=is_fenced)
            pl.when(place == taps - 1)(lambda: windows.release(window, fence=False))

        def release_previous(window: jax.Array, weight: jax.Array, place: Index) -> None:
            last_place = jnp.where(place == 0, taps, place) - 1
            release(windows.previous(window), weights.previous(weight), last_place)

        def step(totals: Sequence[Ref], index: jax.Array, state: _Position) -> _Position:
            window, weight, place = state
            pl.when(place == 0)(lambda: windows.wait(window, self.team))
            pixels = self._pixels(window, first_pixel + place * tap_pixels)
            weights.wait(weight, self.team)
            for part, total in enumerate(totals):
                right = self.scratch["weights"].at[weight, :, pl.ds(part * width, width)]
                fragments.multiply(total, pixels, right, self.scratch["staged"])
            # Registers must not change while wgmma reads them. Aliased steps can overlap.
            plgpu.wgmma_wait(lag * len(totals))
            pl.when(index >= lag)(lambda: (release_previous if lag else release)(*state))
            is_last = place == taps - 1
            window = jnp.where(is_last, windows.next(window), window)
            return window, weights.next(weight), jnp.where(is_last, 0, place + 1)

        def main_loop(*totals: Ref) -> tuple[list[jax.Array], _Position]:
            first = windows.slot(self.turn * tiling.windows), weights.slot(self.turn * tiling.steps)
            zero, steps = np.int32(0), np.int32(tiling.steps)
            state = lax.fori_loop(zero, steps, functools.partial(step, totals), (*first, zero))
            return [total[...] for total in totals], state

        total = plgpu.ACC((config.own_pixels, width), jnp.float32)
        sums, state = pl.run_scoped(main_loop, *[total] * (config.out_channels // width))
        if lag:
            release_previous(*state)
        return sums


def rings(tiling: Tiling, scratch: dict[str, Ref]) -> tuple[Ring, Ring]:
    """Returns the ring of windows and the ring of weights."""
    windows, weights = tiling.slots
    return Ring(windows, *scratch["window_barriers"]), Ring(weights, *scratch["weight_barriers"])
