"""A model of what the kernels cost on an H100. Counts are exact; times are never measured."""

import functools
import math

from jaxconv.pallas import hopper
from jaxconv.pallas.hopper import cdiv
from jaxconv.pallas.tiling import Tiling, tilings
from jaxconv.spec import formats
from jaxconv.spec.conv import ConvSpec
from jaxconv.spec.plan import Cost
from jaxconv.spec.target import H100_MULTIPROCESSORS

# For one multiprocessor and one cycle, at the clock that gives the whole GPU 800 TFLOP/s.
_FLOPS = 4096
_CYCLES_PER_SECOND = 800e12 / H100_MULTIPROCESSORS / _FLOPS
_L2_BYTES = 5.5e12 / H100_MULTIPROCESSORS / _CYCLES_PER_SECOND
_SHARED_BYTES = _LANES = 128
# In cycles.
_FETCH_LATENCY = 1000
_COPY_ISSUE = 60
_CLUSTER_START = 1500
# Instructions for each output.
_STORE_WORK, _NORM_OR_ACTIVATION_WORK = 8, 20


def limited_by(*cycles: float) -> float:
    """Returns a smooth maximum, as hardware units that are nearly as busy delay each other."""
    return sum(each**4 for each in cycles) ** 0.25


def main_loop_cycles(flops: int, columns: int, fetched: float, filled: int) -> float:
    """Returns the cycles for wgmmas of this many columns, with both operands in shared memory."""
    read = flops * (hopper.WGMMA_ROWS + columns) / (hopper.WGMMA_ROWS * columns)
    return limited_by(flops / _FLOPS, fetched / _L2_BYTES, (read + filled) / _SHARED_BYTES)


def seconds(cycles: float) -> float:
    return cycles / _CYCLES_PER_SECOND


def forward(tiling: Tiling, useful_flops: int, multiprocessors: int) -> Cost:
    """Returns the modelled cost of the forward kernel."""
    spec, config, steps = tiling.spec, tiling.config, tiling.steps
    outputs, windows = config.pixels * config.out_channels, tiling.windows
    flops = 2 * outputs * steps * tiling.in_channels
    residual = outputs * formats.itemsize(spec.residual_dtype) if spec.residual_dtype else 0
    own, weights = (
        windows * tiling.window_bytes + tiling.epilogue_passes * residual,
        steps * tiling.weight_bytes,
    )
    fetched = own + weights // config.cluster

    main = main_loop_cycles(flops, config.wgmma_channels, fetched, own + weights)
    if not config.aliased:  # A consumer waits for each wgmma, and only another can fill the gap.
        main *= 1 + 0.6 / config.members
    copies = steps + windows * tiling.sources * math.prod(tiling.copy_grid)
    main = limited_by(main, copies * _COPY_ISSUE, steps * _FETCH_LATENCY / tiling.lookahead)
    work = _STORE_WORK + (_NORM_OR_ACTIVATION_WORK if spec.norm or spec.activation else 0)
    epilogue = config.teams * outputs * work / _LANES + _FETCH_LATENCY
    rounds = cdiv(tiling.tiles, multiprocessors)
    period = max(main, (main + epilogue) / 2) if config.takes_turns else main + epilogue
    cycles = (rounds - 1) * period + main + epilogue + _CLUSTER_START * (config.cluster - 1)
    return Cost(
        str(config),
        useful_flops,
        flops * tiling.tiles,
        fetched * tiling.tiles,
        tiling.shared_bytes,
        seconds(cycles),
    )


@functools.lru_cache(maxsize=256)
def ranked(
    spec: ConvSpec, time_axis: int | None, may_alias: bool, multiprocessors: int
) -> tuple[Tiling, ...]:
    """Returns every tiling, with the fastest by the model first."""
    allowed = (t for t in tilings(spec, time_axis) if may_alias or not t.config.aliased)
    return tuple(sorted(allowed, key=lambda each: forward(each, 0, multiprocessors).seconds))
