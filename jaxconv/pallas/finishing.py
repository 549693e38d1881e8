"""The forward kernel's epilogue, applied a piece at a time so that temporaries fit in registers."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxconv.numerics import activations, epilogue, norm
from jaxconv.pallas import fragments
from jaxconv.pallas.fragments import Ref
from jaxconv.pallas.hopper import CONSUMERS, WGMMA_ROWS
from jaxconv.pallas.products import Tile
from jaxconv.pallas.tiling import PIECE_CHANNELS, RESULT_SLOTS, Tiling

type Piece = tuple[int, int]  # Its first pixel among the consumer's, and first channel in the tile.


def scratch(tiling: Tiling) -> dict[str, object]:
    def buffers(slots: int, dtype: str) -> object:
        return fragments.swizzled_buffer((CONSUMERS * slots, *tiling.config.piece), dtype)

    needed = {"results": buffers(RESULT_SLOTS, tiling.spec.numerics.out_dtype)}
    if dtype := tiling.spec.residual_dtype:
        needed["residuals"] = buffers(tiling.residual_slots, dtype)
        needed["residual_ready"] = plgpu.Barrier(num_barriers=CONSUMERS * tiling.residual_slots)
    return needed


@dataclasses.dataclass
class Share:
    """The part of a tile that one consumer warpgroup computes."""

    locate: Callable[[jax.Array], Tile]
    tile: Tile
    consumer: jax.Array

    def __post_init__(self) -> None:
        config = self.tile.tiling.config
        self.pixels = range(0, config.own_pixels, WGMMA_ROWS)
        self.channels = range(0, config.out_channels, PIECE_CHANNELS)
        passes = [*self.channels] * self.tile.tiling.epilogue_passes
        self.pieces = list(itertools.product(self.pixels, passes))
        self._reads, self._stores = itertools.count(), itertools.count()

    @property
    def first_pixel(self) -> jax.Array:
        config = self.tile.tiling.config
        return lax.rem(self.consumer, np.int32(config.members)) * config.own_pixels

    def _of(self, array: Ref, piece: Piece) -> Ref:
        """Returns the ref of one piece of an array that has the output's shape."""
        tile, config = self.tile, self.tile.tiling.config
        down, across = fragments.unravel(self.first_pixel + piece[0], (config.rows, config.columns))
        starts = (tile.row + down, tile.column + across, tile.channel + piece[1])
        return array.at[tile.item, tile.frame, *map(pl.ds, starts, config.piece)]

    def _residual_slot(self, index: int) -> tuple[Ref, Ref]:
        slots, scratch = self.tile.tiling.residual_slots, self.tile.scratch
        slot = self.consumer * slots + index % slots
        return scratch["residuals"].at[slot], scratch["residual_ready"].at[slot]

    def _fetch_residual(self, index: int) -> None:
        if index < len(self.pieces):
            source = self._of(self.tile.inputs.residual, self.pieces[index])
            fragments.copy_in(source, *self._residual_slot(index))

    def _with_addends(self, sums: Sequence[jax.Array], piece: Piece) -> jax.Array:
        """Returns one piece of the sums, plus the bias and the residual."""
        tile, (pixel, channel) = self.tile, piece
        part, first = divmod(channel, tile.tiling.config.wgmma_channels)
        total = sums[part][pixel : pixel + WGMMA_ROWS, first : first + PIECE_CHANNELS]
        bias = residual = None
        if tile.inputs.bias is not None:
            bias = fragments.for_each_row(tile.inputs.bias, tile.channel + channel, total.shape)
        if tile.inputs.residual is not None:
            buffer, ready = self._residual_slot(index := next(self._reads))
            plgpu.barrier_wait(ready)
            residual = fragments.load_matrix(buffer, tile.interpreted)
            plgpu.commit_smem()  # Orders that load before the copy engine's next write.
            self._fetch_residual(index + tile.tiling.residual_slots)
        return epilogue.add(total, bias, residual, tile.tiling.spec)

    def _store(self, value: jax.Array, piece: Piece, y: Ref) -> None:
        tile, index = self.tile, next(self._stores)
        buffer = tile.scratch["results"].at[self.consumer * RESULT_SLOTS + index % RESULT_SLOTS]
        # A tile starts again at the first slot, which the last one may have ended on.
        plgpu.wait_smem_to_gmem(RESULT_SLOTS - 1 if index else 0, wait_read_only=True)
        value = epilogue.store(value, tile.tiling.spec.numerics)
        fragments.store_rows(buffer, value, tile.interpreted)
        fragments.copy_out(buffer, self._of(y, piece))

    def _normalise(self, sums: Sequence[jax.Array], pixel: int, y: Ref, *prenorm: Ref) -> None:
        """Applies the norm and the activation to `WGMMA_ROWS` pixels, and stores them.

        It adds the bias and residual twice, as the registers cannot hold z as well as the sums.
        """
        spec, squares = self.tile.tiling.spec, None
        assert spec.norm is not None
        for channel in self.channels:
            z = self._with_addends(sums, (pixel, channel))
            squares = (z * z).sum(1) if squares is None else squares + (z * z).sum(1)
            # Without this the compiler delays the additions, and keeps their operands in registers.
            squares = lax.optimization_barrier(squares)
            for array in prenorm:
                self._store(z, (pixel, channel), array)
        assert squares is not None
        scale = norm.inverse_root(squares, spec.norm)
        for channel in self.channels:
            z = self._with_addends(sums, (pixel, channel))
            gamma = fragments.for_each_row(self.tile.inputs.gamma, channel, z.shape)
            value = z * lax.broadcast_in_dim(scale, z.shape, (0,)) * gamma.astype(z.dtype)
            self._store(activations.activate(value, spec.activation), (pixel, channel), y)

    def compute(self, *results: Ref) -> None:
        spec = self.tile.tiling.spec
        for index in range(self.tile.tiling.residual_slots):
            self._fetch_residual(index)
        sums = self.tile.sum_products(self.first_pixel)
        # Addresses are recomputed, as the main loop has no registers to keep them in.
        self.tile, self.consumer = self.locate(self.tile.turn), fragments.opaque(self.consumer)
        if spec.norm:
            for pixel in self.pixels:
                self._normalise(sums, pixel, *results)
            return
        for piece in self.pieces:
            z = self._with_addends(sums, piece)
            self._store(activations.activate(z, spec.activation), piece, *results)
