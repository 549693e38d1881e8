"""Tile sizes for the convolution kernel, within what Hopper's copy engine (TMA) can address."""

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


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def volume_axes(spec: ConvSpec) -> tuple[Axis, ...]:
    """The (D, H, W) axes. A 1-D or 2-D problem has leading axes of size 1."""
    return (Axis(),) * (3 - spec.geometry.rank) + spec.geometry.axes


@dataclasses.dataclass(frozen=True)
class TileConfig:
    """One block computes `rows` x `columns` pixels of one frame, for `out_channels` channels.

    Attributes:
      in_channels: How many input channels one step of the sum takes.
      copy_rows, copy_columns: The pixels of the tile that one copy of x serves.
      pitch: How many pixels are copied for each that is used.
      copy_channels: How many channels are copied, of which `in_channels` are used.
      store_channels: How many output channels are finished and stored at a time.
      stages: How many steps' operands are in shared memory at once.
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


def choose_config(spec: ConvSpec) -> TileConfig:
    geometry = spec.geometry
    _, height, width = volume_axes(spec)
    x_bytes = formats.itemsize(spec.x_dtype)
    pitch = width.stride if width.stride <= _WIDEST_PITCH else 1
    # Keep a stage small enough for two to fit, whatever is fetched and not used.
    steps = [size for size in (64, 32, 16) if size * pitch * x_bytes <= 128 or size == 16]
    in_channels = _least_waste(geometry.in_channels, steps)
    out_channels = _least_waste(geometry.out_channels, [128, 96, 64, 32])
    pixels = 128 if pitch * x_bytes <= 8 and height.out * width.out > 64 else 64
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

    stage = pixels * pitch * copy_channels * x_bytes + in_channels * out_channels * 2
    tile_dtypes = filter(None, (spec.numerics.out_dtype, spec.residual_dtype))
    # The 4 KiB are for the bias, the barriers and alignment.
    fixed = pixels * out_channels * sum(map(formats.itemsize, tile_dtypes)) + 4096
    # Two blocks on a multiprocessor hide each other's waits.
    stages = (SHARED_MEMORY_BYTES // 2 - fixed) // stage
    if stages < 2:
        stages = (SHARED_MEMORY_BYTES - fixed) // stage
    return TileConfig(
        rows,
        columns,
        out_channels,
        in_channels,
        copy_rows,
        copy_columns,
        pitch,
        copy_channels,
        store_channels,
        min(stages, 4),
    )


def _least_waste(channels: int, sizes: list[int]) -> int:
    """The block size that costs least, counting each block's overhead as 16 channels."""
    return min(sizes, key=lambda size: -(-channels // size) * (size + 16))
