"""The implicit-GEMM convolution kernel for Hopper.

A block sums over taps, then over input channels, in that one order. Each step copies a window of
x and a slice of w into shared memory, several steps ahead. The copy engine fills whatever lies
outside x with zeros, which is the padding.

Windows start at any pixel, but wgmma reads shared memory only in tiles that start at multiples of
eight. So x goes through registers, where float32 input is also rounded.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxconv.numerics import epilogue
from jaxconv.pallas.config import TileConfig
from jaxconv.pallas.target import Interpreter
from jaxconv.spec.conv import ConvSpec
from jaxconv.spec.geometry import Axis

Ref = Any


def _unravel(index: jax.Array, shape: tuple[int, ...]) -> list[jax.Array]:
    coordinates = []
    for size in reversed(shape):
        coordinates.append(lax.rem(index, np.int32(size)))
        index = lax.div(index, np.int32(size))
    return coordinates[::-1]


@dataclasses.dataclass(frozen=True)
class _Block:
    """The work of one thread block: where its tile is, and the steps that compute it."""

    spec: ConvSpec
    config: TileConfig
    interpreted: bool
    item: jax.Array
    frame: jax.Array
    row: jax.Array
    column: jax.Array
    channel: jax.Array

    @property
    def channel_steps(self) -> int:
        return pl.cdiv(self.spec.geometry.in_channels, self.config.in_channels)

    def output_tile(self, array: Ref, first: int, count: int) -> Ref:
        return array.at[
            self.item,
            self.frame,
            pl.ds(self.row, self.config.rows),
            pl.ds(self.column, self.config.columns),
            pl.ds(self.channel + first, count),
        ]

    def fetch(
        self, step: jax.Array, x: Ref, w: Ref, windows: Ref, weights: Ref, ready: Ref
    ) -> None:
        config, geometry = self.config, self.spec.geometry
        slot = lax.rem(step, np.int32(config.stages))
        tap, channel_step = _unravel(step, (geometry.taps, self.channel_steps))
        taps = _unravel(tap, geometry.w_shape[:3])
        first_channel = channel_step * config.in_channels

        def copy_window(index: jax.Array) -> None:
            grid = (config.rows // config.copy_rows, config.columns // config.copy_columns)
            down, across = _unravel(index, grid)
            outputs = (
                self.frame,
                self.row + down * config.copy_rows,
                self.column + across * config.copy_columns,
            )
            extents = (1, config.copy_rows, config.copy_columns * config.pitch)
            slices, channel = [], first_channel
            for axis, output, offset, extent in zip(
                geometry.axes, outputs, taps, extents, strict=True
            ):
                start = output * axis.stride + offset * axis.dilation - axis.low
                if extent == 1:
                    start, channel = _single_index(start, channel, axis, x.shape[-1])
                slices.append(pl.ds(start, extent))
            plgpu.copy_gmem_to_smem(
                x.at[self.item, *slices, pl.ds(channel, config.copy_channels)],
                windows.at[slot, pl.ds(index, 1)],
                ready.at[slot],
                oob_mode=plgpu.OOBFillMode.ZEROS,
            )

        pl.loop(np.int32(0), np.int32(config.copies))(copy_window)
        plgpu.copy_gmem_to_smem(
            w.at[
                tap,
                pl.ds(first_channel, config.in_channels),
                pl.ds(self.channel, config.out_channels),
            ],
            weights.at[slot],
            ready.at[slot],
            oob_mode=plgpu.OOBFillMode.ZEROS,
        )

    def sum_products(self, x: Ref, w: Ref, windows: Ref, weights: Ref, ready: Ref) -> jax.Array:
        config = self.config
        steps = self.spec.geometry.taps * self.channel_steps
        fetch = functools.partial(
            self.fetch, x=x, w=w, windows=windows, weights=weights, ready=ready
        )

        def main_loop(total: Ref) -> jax.Array:
            pl.loop(np.int32(0), np.int32(min(config.stages, steps)))(fetch)

            @pl.loop(np.int32(0), np.int32(steps))
            def _(step: jax.Array) -> None:
                slot = lax.rem(step, np.int32(config.stages))
                plgpu.barrier_wait(ready.at[slot])
                pixels = self.load_pixels(windows.at[slot], 0, config.in_channels)
                if pixels.dtype != weights.dtype:
                    pixels = pixels.astype(jnp.float32).astype(weights.dtype)
                self.multiply(total, pixels, weights.at[slot])
                plgpu.commit_smem()  # Orders the reads above before the copy engine's writes.
                pl.when(step + config.stages < steps)(lambda: fetch(step + config.stages))

            return total[...]

        return pl.run_scoped(
            main_loop, plgpu.ACC((config.pixels, config.out_channels), jnp.float32)
        )

    # The interpreter cannot give wgmma registers, or reshape a reference. These three methods are
    # all that differs under it.

    def multiply(self, total: Ref, pixels: jax.Array, weights: Ref) -> None:
        def multiply_and_wait(operand: Any) -> None:
            plgpu.wgmma(total, operand, weights)
            plgpu.wgmma_wait(0)  # Only now may either operand be overwritten.

        def through_memory(buffer: Ref) -> None:
            buffer[...] = pixels
            plgpu.commit_smem()
            multiply_and_wait(buffer)

        if self.interpreted:
            pl.run_scoped(through_memory, plgpu.SMEM(pixels.shape, pixels.dtype))
        else:
            multiply_and_wait(pixels)

    def load_pixels(self, buffer: Ref, first: int, count: int) -> jax.Array:
        """Reads some channels of a buffer as a matrix with a row for each pixel of the tile."""
        shape = (self.config.pixels, buffer.size // self.config.pixels)
        if self.interpreted:
            return buffer[...].reshape(shape)[:, first : first + count]
        matrix = buffer.reshape(shape).at[:, first : first + count]
        return plgpu.load(matrix, layout=plgpu.Layout.WGMMA, optimized=False)

    def store_pixels(self, buffer: Ref, value: jax.Array) -> None:
        if self.interpreted:
            buffer[...] = value.reshape(buffer.shape)
        elif hasattr(plgpu, "store"):  # From JAX 0.12, assignment refuses bank conflicts.
            plgpu.store(buffer.reshape(value.shape), value, optimized=False)
        else:
            buffer.reshape(value.shape)[...] = value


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


def _grid(spec: ConvSpec, config: TileConfig) -> tuple[int, ...]:
    tile = (1, 1, config.rows, config.columns, config.out_channels)
    return tuple(map(pl.cdiv, spec.geometry.y_shape, tile))


def _scratch(
    spec: ConvSpec, config: TileConfig, w_dtype: Any, addends: dict[str, jax.Array]
) -> dict[str, Any]:
    def plain(shape: tuple[int, ...], dtype: Any) -> Any:
        return plgpu.SMEM(shape, jnp.dtype(dtype), transforms=())

    window = (config.copy_rows, config.copy_columns * config.pitch, config.copy_channels)
    tile = (config.rows, config.columns)
    stores = config.out_channels // config.store_channels
    swizzled = config.weight_swizzle_channels
    scratch = {
        "windows": plain((config.stages, config.copies, *window), spec.x_dtype),
        "weights": plgpu.SMEM(
            (config.stages, config.in_channels, config.out_channels),
            w_dtype,
            transforms=(
                plgpu.TilingTransform((8, swizzled)),  # type: ignore[abstract]
                plgpu.SwizzleTransform(2 * swizzled),  # type: ignore[abstract]
            ),
        ),
        "ready": plgpu.Barrier(num_arrivals=config.copies + 1, num_barriers=config.stages),
        "result": plain((stores, *tile, config.store_channels), spec.numerics.out_dtype),
    }
    if "residual" in addends:
        scratch["residual_tile"] = plain((*tile, config.out_channels), addends["residual"].dtype)
        scratch["residual_ready"] = plgpu.Barrier()
    return scratch


def conv(
    x: jax.Array,
    w: jax.Array,
    addends: dict[str, jax.Array],
    spec: ConvSpec,
    config: TileConfig,
    interpreter: Interpreter | None,
) -> jax.Array:
    """Runs a 3-D, channels-last `spec` on arrays that the copy engine can address.

    `w` is (taps, Cin, Cout). `addends` may hold "bias" and "residual".
    """
    grid = _grid(spec, config)

    def jaxconv_conv(*refs: Ref, result: Ref, **scratch: Ref) -> None:
        x_ref, w_ref, *addend_refs, y_ref = refs
        inputs = dict(zip(addends, addend_refs, strict=True))
        item, frame, down, across, block_index = _unravel(lax.axis_index("tile"), grid)
        block = _Block(
            spec,
            config,
            interpreter is not None,
            item,
            frame,
            down * config.rows,
            across * config.columns,
            block_index * config.out_channels,
        )
        if "residual" in inputs:
            plgpu.copy_gmem_to_smem(
                block.output_tile(inputs["residual"], 0, config.out_channels),
                scratch["residual_tile"],
                scratch["residual_ready"],
                oob_mode=plgpu.OOBFillMode.ZEROS,
            )
        total = block.sum_products(
            x_ref, w_ref, scratch["windows"], scratch["weights"], scratch["ready"]
        )
        if "residual" in inputs:
            plgpu.barrier_wait(scratch["residual_ready"])
        # A few channels at a time, so that the epilogue's temporaries fit in registers.
        count = config.store_channels
        for index, first in enumerate(range(0, config.out_channels, count)):
            sums = total[:, first : first + count]
            bias = residual = None
            if "bias" in inputs:
                row = plgpu.load(
                    inputs["bias"].at[pl.ds(block.channel + first, count)],
                    layout=plgpu.Layout.WGMMA.reduce(0),
                    optimized=False,
                )
                bias = lax.broadcast_in_dim(row, sums.shape, (1,))
            if "residual" in inputs:
                residual = block.load_pixels(scratch["residual_tile"], first, count)
            block.store_pixels(result.at[index], epilogue.apply(sums, bias, residual, spec))
            plgpu.commit_smem()
            # The copy engine drops what lies outside y.
            plgpu.copy_smem_to_gmem(result.at[index], block.output_tile(y_ref, first, count))
        plgpu.wait_smem_to_gmem(0)

    y = plgpu.kernel(
        jaxconv_conv,
        out_type=jax.ShapeDtypeStruct(spec.geometry.y_shape, jnp.dtype(spec.numerics.out_dtype)),
        scratch_types=_scratch(spec, config, w.dtype, addends),
        grid=(int(np.prod(grid)),),  # CUDA's other two grid axes stop at 65,535.
        grid_names=("tile",),
        # Warpgroup semantics has no erf, and cannot infer a layout for the untiled windows.
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        interpret=interpreter and interpreter.params,
    )(x, w, *addends.values())
    if interpreter:
        interpreter.after_kernel()
    return y
