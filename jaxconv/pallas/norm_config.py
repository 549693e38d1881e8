"""How the `rms_norm` kernels divide their rows."""

import dataclasses

from jaxconv.pallas.hopper import cdiv

# 64 rows of this many channels, twice over, fit in shared memory in any types.
_WIDEST_NARROW_ROW = 384
WIDEST_NORM_ROW = 8192


@dataclasses.dataclass(frozen=True)
class NormConfig:
    """A thread block normalises `rows` rows, which it copies in `parts` of `width` channels."""

    is_wide: bool
    rows: int
    width: int
    parts: int


def choose_norm_config(channels: int) -> NormConfig:
    if channels > _WIDEST_NARROW_ROW:
        return NormConfig(True, 8 if channels <= 2048 else 2, 256, cdiv(channels, 256))
    # Mosaic turns a store that looks contiguous into a flat copy, which is not clipped at the end
    # of the array. A store of fewer channels than y has never looks contiguous.
    width = 16 if channels == 32 else 32
    return NormConfig(False, 64, width, cdiv(channels, width))
