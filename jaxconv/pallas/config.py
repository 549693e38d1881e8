"""Tile sizes for the kernels, within what Hopper's copy engine (TMA) can address."""

import dataclasses
import math

from jaxconv.spec import formats
from jaxconv.spec.conv import ConvSpec
from jaxconv.spec.geometry import Axis

SHARED_MEMORY_BYTES = 232_448
TMA_STRIDE_BYTES = 16  # Strides in global memory are multiples of this,
TMA_TARGET_BYTES = 128  # destinations in shared memory are aligned to this,
TMA_LONGEST_BOX = 256  # and no side of a copy is longer than this.
# Up to this stride along W, a copy also fetches the pixels that the tap skips.
_WIDEST_PITCH = 8
# 64 rows of this many channels, and their results, fit in shared memory in any types.
_WIDEST_NARROW_ROW = 384
WIDEST_NORM_ROW = 8192


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def volume_axes(spec: ConvSpec) -> tuple[Axis, ...]:
    """The (D, H, W) axes. A 1-D or 2-D problem has leading axes of size 1."""
    return (Axis(),) * (3 - spec.geometry.rank) + spec.geometry.axes


@dataclasses.dataclass(frozen=True)
class TileConfig:
    """A tile is `rows` x `columns` pixels of one frame, for `out_channels` channels.

    Attributes:
      in_channels: How many input channels one step of the sum takes.
      copy_rows, copy_columns: The pixels of the tile that one copy of x serves.
      pitch: How many pixels are copied for each that is used.
      copy_channels: How many channels are copied, of which `in_channels` are used.
      store_channels: How many output channels are finished and stored at a time.
      stages: How many steps' operands are in shared memory at once. At 0, nothing fits.
      tiles: How many tiles of the same pixels a thread block computes: for a norm, all of them.
      time_axis: Which of (D, H, W) has a history, if any.
    """

    rows: int
    columns: int
    out_channels: int
    in_channels: int
    copy_rows: int
    copy_columns: int
    pitch: int
    copy_channels: int
    store_channels: int
    stages: int
    tiles: int
    time_axis: int | None

    @property
    def copy_extents(self) -> tuple[int, int, int]:
        return 1, self.copy_rows, self.copy_columns * self.pitch

    @property
    def windows(self) -> int:
        """A copy that spans several times is made from both the history and x."""
        return 1 if self.time_axis is None or self.copy_extents[self.time_axis] == 1 else 2

    @property
    def pixels(self) -> int:
        return self.rows * self.columns

    @property
    def copies(self) -> int:
        return self.pixels // (self.copy_rows * self.copy_columns)

    @property
    def weight_swizzle_channels(self) -> int:
        """Weights are copied in tiles of 8 input channels by this many output channels."""
        return math.gcd(self.out_channels, self.in_channels)


def choose_config(spec: ConvSpec, time_axis: int | None = None) -> TileConfig:
    _, height, width = volume_axes(spec)
    small = _config(spec, 64, time_axis)
    if small.pitch * formats.itemsize(spec.x_dtype) > 8 or height.out * width.out <= 64:
        return small
    large = _config(spec, 128, time_axis)
    return large if large.stages >= 2 else small


def _config(spec: ConvSpec, pixels: int, time_axis: int | None) -> TileConfig:
    geometry = spec.geometry
    _, height, width = volume_axes(spec)
    x_bytes = formats.itemsize(spec.x_dtype)
    pitch = width.stride if width.stride <= _WIDEST_PITCH else 1
    # Keep a stage small enough for two to fit, whatever is fetched and not used.
    steps = [size for size in (64, 32, 16) if size * pitch * x_bytes <= 128 or size == 16]
    in_channels = _least_waste(geometry.in_channels, steps)
    out_channels = _least_waste(geometry.out_channels, [128, 96, 64, 32])
    columns = min(
        (size for size in (16, 32, 8, 64, 128) if size <= pixels),
        key=lambda size: round_up(width.out, size) * round_up(height.out, pixels // size),
    )
    rows = pixels // columns
    copy_columns = 1 if pitch < width.stride else columns
    while copy_columns * pitch > TMA_LONGEST_BOX:
        copy_columns //= 2
    copy_rows = rows if height.stride == 1 and copy_columns == columns else 1
    # Eight spare channels stagger the rows across shared memory's banks.
    copy_channels = in_channels + 8
    if copy_columns == 1:
        copy_channels = round_up(in_channels, TMA_TARGET_BYTES // x_bytes)
    # Mosaic turns a store that looks contiguous into a flat copy, which is not clipped at the end
    # of a row or a frame. A store of fewer channels than y has never looks contiguous.
    store_channels = 16 if geometry.out_channels == 32 else 32
    config = TileConfig(
        rows,
        columns,
        out_channels,
        in_channels,
        copy_rows,
        copy_columns,
        pitch,
        copy_channels,
        store_channels,
        stages=0,
        tiles=-(-geometry.out_channels // out_channels) if spec.norm else 1,
        time_axis=time_axis,
    )
    return dataclasses.replace(config, stages=_stages(spec, config))


def _stages(spec: ConvSpec, config: TileConfig) -> int:
    window = config.pixels * config.pitch * config.copy_channels * formats.itemsize(spec.x_dtype)
    stage = config.windows * window + config.in_channels * config.out_channels * 2
    stashed = ["float32"] * config.tiles if config.tiles > 1 else []
    tile_dtypes = filter(None, (spec.numerics.out_dtype, spec.residual_dtype, *stashed))
    # The 4 KiB are for the barriers and alignment.
    fixed = config.pixels * config.out_channels * sum(map(formats.itemsize, tile_dtypes)) + 4096
    # Two blocks on a multiprocessor hide each other's waits.
    stages = (SHARED_MEMORY_BYTES // 2 - fixed) // stage
    if stages < 2:
        stages = (SHARED_MEMORY_BYTES - fixed) // stage
    return max(min(stages, 4), 0)


def _least_waste(channels: int, sizes: list[int]) -> int:
    """The block size that costs least, counting each block's overhead as 16 channels."""
    return min(sizes, key=lambda size: -(-channels // size) * (size + 16))


@dataclasses.dataclass(frozen=True)
class NormConfig:
    """A thread block normalises `rows` rows, which it copies in `parts` of `width` channels."""

    is_wide: bool
    rows: int
    width: int
    parts: int


def choose_norm_config(channels: int) -> NormConfig:
    if channels > _WIDEST_NARROW_ROW:
        return NormConfig(True, 8 if channels <= 2048 else 2, 256, -(-channels // 256))
    width = 16 if channels == 32 else 32  # So that no store looks contiguous, as above.
    return NormConfig(False, 64, width, -(-channels // width))
