"""The forward kernel's tile configs, and the copies and buffers that follow from one."""

import dataclasses
import functools
import itertools
import math

from jaxconv.pallas import hopper
from jaxconv.pallas.hopper import CONSUMERS, WGMMA_ROWS, cdiv, round_up
from jaxconv.spec import formats
from jaxconv.spec.accumulate.order import SumOrder
from jaxconv.spec.conv import ConvSpec

# The epilogue finishes and stores 64 pixels of this many channels at a time.
PIECE_CHANNELS = 32
RESULT_SLOTS = 2
WIDEST_NORM = hopper.MOST_ACCUMULATOR_REGISTERS * hopper.WARPGROUP_THREADS // WGMMA_ROWS
# Up to this stride along W, in bytes of a channel, a copy also fetches the pixels that a tap skips.
_WIDEST_PITCH_BYTES = 16
_MOST_SLOTS = 12
_MOST_HALO = 32


@dataclasses.dataclass(frozen=True)
class TileConfig:
    """The forward kernel's tunable options. None of them changes the order of a sum.

    Attributes:
      rows, columns, out_channels: A tile is that many pixels of one frame, and channels.
      takes_turns: Each consumer has tiles of its own, and finishes one while the other multiplies.
        Otherwise each has half of every tile's pixels.
      aliased: wgmma reads x from shared memory. Otherwise x goes through registers.
      cluster: How many blocks share each copy of the weights.
    """

    rows: int
    columns: int
    out_channels: int
    takes_turns: bool
    aliased: bool
    cluster: int

    def __str__(self) -> str:
        words = ["turns" if self.takes_turns else "halves"]
        words.append("aliased" if self.aliased else "registers")
        if self.cluster > 1:
            words.append("paired")
        return " ".join([f"{self.rows}x{self.columns}x{self.out_channels}", *words])

    @property
    def pixels(self) -> int:
        return self.rows * self.columns

    @property
    def teams(self) -> int:
        """The number of tiles in progress in a block. The consumers of one tile are a team."""
        return CONSUMERS if self.takes_turns else 1

    @property
    def members(self) -> int:
        """The number of consumers in a team."""
        return CONSUMERS // self.teams

    @property
    def own_pixels(self) -> int:
        """The number of a tile's pixels that one consumer computes."""
        return self.pixels // self.members

    @property
    def wgmma_channels(self) -> int:
        return self.out_channels // cdiv(self.out_channels, hopper.WGMMA_MOST_COLUMNS)

    @property
    def piece(self) -> tuple[int, int, int]:
        """The rows, columns and channels that the epilogue finishes at a time."""
        columns = min(self.columns, WGMMA_ROWS)
        return WGMMA_ROWS // columns, columns, PIECE_CHANNELS

    @property
    def pieces(self) -> int:
        """The number of pieces in one consumer's part of a tile."""
        return self.own_pixels * self.out_channels // math.prod(self.piece)


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A config applied to a 3-D, channels-last spec, with any history along `time_axis`.

    A *step* multiplies `in_channels` of one tap. A *window* of x serves `shared_taps` steps.
    """

    spec: ConvSpec
    config: TileConfig
    time_axis: int | None = None

    @property
    def _x_bytes(self) -> int:
        return formats.itemsize(self.spec.x_dtype)

    @functools.cached_property
    def pitch(self) -> int:
        """The number of pixels copied for each one that is used."""
        stride = self.spec.geometry.axes[2].stride
        return stride if stride * self._x_bytes <= _WIDEST_PITCH_BYTES else 1

    @functools.cached_property
    def in_channels(self) -> int:
        """The channels in a step. Every choice gives the sums of the default `SumOrder`."""
        geometry, pitch_bytes = self.spec.geometry, self.pitch * self._x_bytes
        is_free = geometry.axes[1].kernel == 1  # No tap comes between two blocks of channels.
        if geometry.in_channels <= 16 or (is_free and pitch_bytes > 8):
            return 16
        sizes = (geometry.in_channels, geometry.out_channels, self.config.wgmma_channels)
        is_wide = is_free and pitch_bytes == 2 and math.gcd(64, *sizes) == 64
        return 64 if is_wide else SumOrder().channel_block

    @functools.cached_property
    def copy_columns(self) -> int:
        """The number of a tile's columns that one copy of x serves."""
        if self.pitch < self.spec.geometry.axes[2].stride:
            return 1
        columns = self.config.columns
        while columns * self.pitch > hopper.TMA_LONGEST_BOX:
            columns //= 2
        return columns

    @functools.cached_property
    def _is_one_copy(self) -> bool:
        return self.spec.geometry.axes[1].stride == 1 and self.copy_columns == self.config.columns

    @functools.cached_property
    def shared_taps(self) -> int:
        height = self.spec.geometry.axes[1]
        overlaps = height.dilation < self.config.rows and height.span - 1 <= _MOST_HALO
        return height.kernel if self._is_one_copy and overlaps else 1

    @property
    def window_rows(self) -> int:
        return self.config.rows + (self.shared_taps - 1) * self.spec.geometry.axes[1].dilation

    @functools.cached_property
    def copy_shape(self) -> tuple[int, int, int, int]:
        """The (D, H, W, C) extent of one copy of x."""
        channels = self.in_channels
        if self.copy_columns == 1:
            channels = round_up(channels, hopper.TMA_TARGET_BYTES // self._x_bytes)
        elif not self.config.aliased:
            channels += 8  # They stagger the rows across shared memory's banks.
        rows = self.window_rows if self._is_one_copy else 1
        return 1, rows, self.copy_columns * self.pitch, channels

    @property
    def copy_grid(self) -> tuple[int, int]:
        return self.window_rows // self.copy_shape[1], self.config.columns // self.copy_columns

    @property
    def sources(self) -> int:
        """The number of arrays that a copy reads: both history and x, if it spans several times."""
        return 1 if self.time_axis is None or self.copy_shape[self.time_axis] == 1 else 2

    @property
    def step_grid(self) -> tuple[int, int, int, int]:
        """The order of every sum, outermost first: D tap, W tap, block of channels, H tap."""
        depth, height, width, channels, _ = self.spec.geometry.w_shape
        return depth, width, cdiv(channels, self.in_channels), height

    @property
    def steps(self) -> int:
        return math.prod(self.step_grid)

    @property
    def windows(self) -> int:
        return self.steps // self.shared_taps

    @property
    def pixel_grid(self) -> tuple[int, int, int, int]:
        """Tiles along batch, rows, columns and frames. Frames are last, to be reused from L2."""
        items, frames, height, width, _ = self.spec.geometry.y_shape
        return items, cdiv(height, self.config.rows), cdiv(width, self.config.columns), frames

    @property
    def channel_tiles(self) -> int:
        return cdiv(self.spec.geometry.out_channels, self.config.out_channels)

    @property
    def tiles(self) -> int:
        return math.prod(self.pixel_grid) * self.channel_tiles

    @property
    def window_bytes(self) -> int:
        return self.sources * math.prod((*self.copy_grid, *self.copy_shape)) * self._x_bytes

    @property
    def weight_bytes(self) -> int:
        return self.in_channels * self.config.out_channels * 2

    @property
    def epilogue_passes(self) -> int:
        """The number of passes over a tile: a norm takes one to sum squares, and one to scale."""
        return 2 if self.spec.norm else 1

    @property
    def residual_slots(self) -> int:
        dtype = self.spec.residual_dtype
        return 0 if dtype is None else min(self.config.pieces, 2)

    @property
    def _epilogue_bytes(self) -> int:
        result = RESULT_SLOTS * formats.itemsize(self.spec.numerics.out_dtype)
        residual = self.residual_slots * formats.itemsize(self.spec.residual_dtype or "float32")
        return CONSUMERS * math.prod(self.config.piece) * (result + residual)

    @functools.cached_property
    def slots(self) -> tuple[int, int]:
        """The numbers of window and weight buffers that let the producer run furthest ahead."""
        room = hopper.SHARED_MEMORY_BYTES - self._epilogue_bytes
        options = (
            (windows, min((room - windows * self.window_bytes) // self.weight_bytes, _MOST_SLOTS))
            for windows in range(2, _MOST_SLOTS + 1)
        )
        return max(options, key=self._lookahead)

    def _lookahead(self, slots: tuple[int, int]) -> int:
        return min((slots[0] - 1) * self.shared_taps, slots[1] - 1)

    @property
    def lookahead(self) -> int:
        """The number of steps that the producer can run ahead."""
        return self._lookahead(self.slots)

    @property
    def shared_bytes(self) -> int:
        windows, weights = self.slots
        return windows * self.window_bytes + weights * self.weight_bytes + self._epilogue_bytes

    @property
    def is_possible(self) -> bool:
        config, geometry = self.config, self.spec.geometry
        held = config.own_pixels * config.out_channels // hopper.WARPGROUP_THREADS
        if not config.aliased and config.own_pixels > WGMMA_ROWS:
            held += config.own_pixels * self.in_channels // hopper.WARPGROUP_THREADS
        is_plain = self.spec.x_dtype == self.spec.w_dtype and geometry.axes[2].stride == 1
        return (
            config.own_pixels % WGMMA_ROWS == 0
            and held <= hopper.MOST_ACCUMULATOR_REGISTERS
            and (not config.aliased or (is_plain and self.sources == 1))
            and math.prod(self.pixel_grid) % config.cluster == 0
            # Mosaic would drop H from a store, index and all, and so not clip it.
            and not (geometry.axes[1].out == 1 == config.piece[0] < config.rows)
            and self.lookahead >= 1
        )


def tilings(spec: ConvSpec, time_axis: int | None) -> list[Tiling]:
    """Returns every tiling that can run the spec."""
    channels = round_up(spec.geometry.out_channels, PIECE_CHANNELS)
    widths = [width for width in (32, 64, 96, 128, 192, 256) if width <= channels]
    if spec.norm:  # Its tile has all the channels.
        widths = [round_up(channels, PIECE_CHANNELS * cdiv(channels, hopper.WGMMA_MOST_COLUMNS))]
    shapes = [
        (pixels // columns, columns)
        for pixels in (64, 128, 256, 512)
        for columns in (16, 8, 32, 64, 128, 256)
        if columns <= pixels
    ]
    choices = itertools.product(shapes, widths, (True, False), (True, False), (1, 2))
    every = (
        Tiling(spec, TileConfig(*shape, width, takes_turns, aliased, cluster), time_axis)
        for shape, width, takes_turns, aliased, cluster in choices
    )
    return [tiling for tiling in every if tiling.is_possible]
