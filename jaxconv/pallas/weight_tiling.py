"""How the weight-gradient kernel divides its work. It depends only on the shape and the GPU."""

import dataclasses
import functools
import itertools
import math

from jaxconv.pallas import cost, hopper
from jaxconv.pallas.hopper import CONSUMERS, WGMMA_ROWS, cdiv
from jaxconv.spec.geometry import Geometry
from jaxconv.spec.plan import Cost

# One row of a copy is a swizzled tile for each group of channels.
TILE_PIXELS, TILE_CHANNELS = 8, 32
_MOST_SHARED_TAPS, _MOST_HALO, _MOST_SLOTS = 3, 32, 6
_BLOCK_OVERHEAD_STEPS = 6
_MOST_PARTIAL_SUMS = 2**24


@dataclasses.dataclass(frozen=True)
class WeightTiling:
    """The weight-gradient kernel's tile sizes.

    A block sums, for a few H taps and some channels, over one of `splits` runs of the pixels.

    Attributes:
      geometry: The convolution, with three spatial axes.
      rows, strips: A step takes this many rows of this many strips of 8 columns. One of them is 1.
      own_out_channels: The output channels of each consumer, which has 64 input channels.
      halves_inputs: The consumers have different input channels, or else different output ones.
    """

    geometry: Geometry
    rows: int
    strips: int
    own_out_channels: int
    halves_inputs: bool
    multiprocessors: int

    @property
    def pixels(self) -> int:
        return self.rows * self.strips * TILE_PIXELS

    @property
    def in_channels(self) -> int:
        return WGMMA_ROWS * (CONSUMERS if self.halves_inputs else 1)

    @property
    def out_channels(self) -> int:
        return self.own_out_channels * (1 if self.halves_inputs else CONSUMERS)

    @property
    def shared_taps(self) -> int:
        height = self.geometry.axes[1]
        taps = min(height.kernel, _MOST_SHARED_TAPS)
        overlaps = height.dilation < self.rows and (taps - 1) * height.dilation <= _MOST_HALO
        return taps if height.stride == 1 and overlaps else 1

    @property
    def window_rows(self) -> int:
        return self.rows + (self.shared_taps - 1) * self.geometry.axes[1].dilation

    @property
    def weight_grid(self) -> tuple[int, ...]:
        sizes = (1, self.shared_taps, 1, self.in_channels, self.out_channels)
        return tuple(map(cdiv, self.geometry.w_shape, sizes))

    @property
    def pixel_grid(self) -> tuple[int, int, int, int]:
        """Steps along batch, rows, columns and frames, in the forward kernel's order."""
        items, frames, height, width, _ = self.geometry.y_shape
        return items, cdiv(height, self.rows), cdiv(width, self.strips * TILE_PIXELS), frames

    @property
    def steps(self) -> int:
        """The number of steps in all the splits together."""
        return math.prod(self.pixel_grid)

    @property
    def padded_w_shape(self) -> tuple[int, ...]:
        depth, height, width, inputs, outputs = self.weight_grid
        channels = (inputs * self.in_channels, outputs * self.out_channels)
        return depth, height * self.shared_taps, width, *channels

    def _critical_steps(self, splits: int) -> int:
        waves = cdiv(splits * math.prod(self.weight_grid), self.multiprocessors)
        return waves * (cdiv(self.steps, splits) + _BLOCK_OVERHEAD_STEPS)

    @functools.cached_property
    def splits(self) -> int:
        """The smallest number of splits that finishes soonest, so that none is empty."""
        most = min(self.multiprocessors, _MOST_PARTIAL_SUMS // math.prod(self.padded_w_shape))
        return min(range(1, max(most, 1) + 1), key=self._critical_steps)

    @property
    def step_bytes(self) -> int:
        per_column = self.window_rows * self.in_channels + self.rows * self.out_channels
        return 2 * self.strips * TILE_PIXELS * per_column

    @property
    def slots(self) -> int:
        return min(hopper.SHARED_MEMORY_BYTES // self.step_bytes, _MOST_SLOTS)

    @property
    def cost(self) -> Cost:
        flops = 2 * self.pixels * self.shared_taps * self.in_channels * self.out_channels
        cycles = cost.main_loop_cycles(flops, self.own_out_channels, *[self.step_bytes] * 2)
        steps = self.steps * math.prod(self.weight_grid)
        return Cost(
            f"{self.shared_taps}x{self.in_channels}x{self.out_channels} in {self.splits} splits",
            self.geometry.flops,
            flops * steps,
            self.step_bytes * steps,
            self.step_bytes * self.slots,
            cost.seconds(cycles * self._critical_steps(self.splits)),
        )


@functools.lru_cache(maxsize=256)
def choose(geometry: Geometry, multiprocessors: int) -> WeightTiling:
    """Returns the tiling that the cost model ranks fastest."""
    every = (
        WeightTiling(geometry, rows, strips, channels, halves_inputs, multiprocessors)
        for rows, strips in ((16, 1), (8, 1), (4, 1), (1, 8))
        for channels, halves_inputs in itertools.product((32, 64, 96, 128), (True, False))
    )
    return min((each for each in every if each.slots >= 3), key=lambda each: each.cost.seconds)
