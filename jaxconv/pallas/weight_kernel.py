"""The weight-gradient kernel for Hopper: xᵀ times the cotangent, summed over pixels.

Each block writes partial sums of its own, so there are no atomics and repeats are bitwise equal.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxconv.pallas import fragments, hopper, pipeline
from jaxconv.pallas.fragments import Allocation, Index, Operand, Ref, unravel
from jaxconv.pallas.pipeline import Ring
from jaxconv.pallas.weight_tiling import TILE_CHANNELS, TILE_PIXELS, WeightTiling
from jaxconv.spec.geometry import Axis
from jaxconv.spec.target import Interpreter


@dataclasses.dataclass(frozen=True)
class _Block:
    """One thread block's taps, channels and run of pixels, and the buffers that it uses."""

    tiling: WeightTiling
    interpreted: bool
    ring: Ring
    windows: Ref
    cotangents: Ref
    staged: dict[str, Ref]
    split: jax.Array
    taps: tuple[jax.Array, ...]
    in_channel: jax.Array
    out_channel: jax.Array

    @property
    def _longest_run(self) -> int:
        return hopper.cdiv(self.tiling.steps, self.tiling.splits)

    @property
    def steps(self) -> jax.Array:
        return jnp.minimum(self.tiling.steps - self.split * self._longest_run, self._longest_run)

    def fetch(self, step: jax.Array, x: Ref, g: Ref) -> None:
        tiling, geometry = self.tiling, self.tiling.geometry
        depth, *plane = geometry.axes
        item, down, across, frame = unravel(
            self.split * self._longest_run + step, tiling.pixel_grid
        )
        row, column = down * tiling.rows, across * tiling.strips * TILE_PIXELS
        slot, ready = self.ring.claim(step)

        def copy(
            array: Ref, buffers: Ref, image: Index, row: Index, column: Index, channel: Index
        ) -> None:
            buffer = buffers[0].at[slot]
            strips, rows, groups = buffer.shape[:3]
            channels = pl.ds(lax.div(channel, np.int32(TILE_CHANNELS)), groups)

            @pl.loop(np.int32(0), np.int32(strips))
            def _(strip: jax.Array) -> None:
                columns = pl.ds(column + strip * TILE_PIXELS, TILE_PIXELS)
                source = array.at[image, pl.ds(row, rows), columns, channels]
                fragments.copy_in(source, buffer.at[strip].transpose((0, 2, 1, 3)), ready)

        copy(g, self.cotangents, item * depth.out + frame, row, column, self.out_channel)
        phase, starts = jnp.int32(0), []
        for axis, tap, start in zip(plane, self.taps[1:], (row, column), strict=True):
            shift, remainder = unravel(tap * axis.dilation, (axis.span, axis.stride))
            phase = phase * axis.stride + remainder
            starts.append(start + shift - axis.low)
        frame = frame * depth.stride + self.taps[0] * depth.dilation - depth.low
        frame, is_zero = fragments.single_index(frame, depth)
        if tiling.window_rows == 1:
            starts[0], is_outside = fragments.single_index(starts[0], Axis(x.shape[1]))
            is_zero |= is_outside
        image = (phase * geometry.batch + item) * depth.size + frame
        column = jnp.where(is_zero, x.shape[2], starts[1])
        copy(x, self.windows, image, starts[0], column, self.in_channel)

    def _operand(
        self, buffers: Ref, slot: jax.Array, first_pixel: int, channels: pl.Slice
    ) -> Operand:
        """Returns a matrix of pixels by channels."""
        if not self.interpreted:
            pixels = pl.ds(first_pixel, self.tiling.pixels)
            return buffers[1].at[slot, pixels, channels]
        values = lax.collapse(lax.collapse(buffers[0][slot].swapaxes(2, 3), 3), 0, 3)
        values = values[first_pixel : first_pixel + self.tiling.pixels]
        return lax.dynamic_slice_in_dim(values, channels.start, int(channels.size), 1)

    def consume(self, consumer: jax.Array, partials: Ref) -> None:
        tiling, rows = self.tiling, hopper.WGMMA_ROWS
        inputs = pl.ds(consumer * (tiling.in_channels - rows), rows)
        own = tiling.own_out_channels
        outputs = pl.ds(consumer * (tiling.out_channels - own), own)
        tap_pixels = tiling.geometry.axes[1].dilation * TILE_PIXELS

        def main_loop(*totals: Ref) -> list[jax.Array]:
            @pl.loop(np.int32(0), self.steps)
            def _(step: jax.Array) -> None:
                self.ring.wait(slot := self.ring.slot(step))
                right = self._operand(self.cotangents, slot, 0, outputs)
                for tap, total in enumerate(totals):
                    left = self._operand(self.windows, slot, tap * tap_pixels, inputs)
                    fragments.multiply(total, left.transpose((1, 0)), right, self.staged)
                plgpu.wgmma_wait(len(totals))  # This step stays queued, and the last is done.
                pl.when(step > 0)(
                    lambda: self.ring.release(self.ring.previous(slot), fence=self.interpreted)
                )

            return [total[...] for total in totals]

        sums = pl.run_scoped(main_loop, *[plgpu.ACC((rows, own), jnp.float32)] * tiling.shared_taps)
        self.ring.release(self.ring.slot(self.steps - 1), fence=self.interpreted)
        depth, down, across = self.taps
        channels = (
            pl.ds(self.in_channel + inputs.start, rows),
            pl.ds(self.out_channel + outputs.start, own),
        )
        for tap, total in enumerate(sums):
            place = partials.at[self.split, depth, down + tap, across, *channels]
            fragments.store(place, total, self.interpreted)


def partial_sums(
    x: jax.Array, g: jax.Array, tiling: WeightTiling, interpreter: Interpreter | None
) -> jax.Array:
    """Returns float32 sums for each split of the pixels, in the padded shape of w.

    x and g are (images, H, W, groups, 32), and x has images for each phase of its strides.
    """
    interpreted, grid = interpreter is not None, (tiling.splits, *tiling.weight_grid)

    def jaxconv_weight_gradient(x: Ref, g: Ref, out: Ref, barriers: Ref, **buffers: Ref) -> None:
        split, depth, down, across, inputs, outputs = unravel(lax.axis_index("block"), grid)
        block = _Block(
            tiling,
            interpreted,
            Ring(tiling.slots, *barriers),
            split=split,
            taps=(depth, down * tiling.shared_taps, across),
            in_channel=inputs * tiling.in_channels,
            out_channel=outputs * tiling.out_channels,
            **buffers,
        )

        def produce() -> None:
            pl.loop(np.int32(0), block.steps)(
                lambda step: block.fetch(fragments.opaque(step), x, g)
            )
            block.ring.drain(block.steps)

        pipeline.specialise(produce, lambda consumer: block.consume(consumer, out))

    def buffers(rows: int, channels: int) -> Allocation:
        tiles = (tiling.strips, rows, channels // TILE_CHANNELS, TILE_PIXELS, TILE_CHANNELS)
        matrix = (tiling.slots, tiling.strips * rows * TILE_PIXELS, channels)
        return fragments.aliased_buffer((tiling.slots, *tiles), matrix, x.dtype, interpreted)

    scratch = {
        "windows": buffers(tiling.window_rows, tiling.in_channels),
        "cotangents": buffers(tiling.rows, tiling.out_channels),
        "staged": fragments.staging(
            x.dtype,
            interpreted,
            left=(hopper.WGMMA_ROWS, tiling.pixels),
            right=(tiling.pixels, tiling.own_out_channels),
        ),
        "barriers": pipeline.barriers(tiling.slots, 2 * tiling.strips, hopper.CONSUMERS),
    }
    result = jax.ShapeDtypeStruct((tiling.splits, *tiling.padded_w_shape), jnp.float32)
    body, blocks = jaxconv_weight_gradient, math.prod(grid)
    return fragments.launch(
        body, [x, g], [result], scratch, blocks, interpreter, warpgroups=hopper.CONSUMERS + 1
    )[0]
