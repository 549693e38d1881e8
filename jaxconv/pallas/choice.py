"""Chooses a call's tile config: a forced one, the best on record, or the cost model's best."""

import os
from collections.abc import Sequence

import jax

from jaxconv.pallas.tiling import TileConfig, Tiling
from jaxconv.spec.conv import ConvSpec
from jaxconv.spec.norm import NormCallSpec
from jaxconv.spec.target import Measurement, Target

IS_RECORDED = "a tuning record shows the kernel right and faster"
NOT_RECORDED = "no tuning record from this hardware shows it right and faster"

# A `TileConfig` for the tuner to try. It is part of jit's cache key.
forced_config = jax.make_user_context(None)


def may_alias() -> bool:
    return os.environ.get("JAXCONV_NO_ALIASING", "") in ("", "0")


def recorded(
    spec: ConvSpec | NormCallSpec, target: Target, backward: bool = False
) -> list[Measurement]:
    """Returns the tuning records that passed on this GPU, fastest first."""
    found = target.measurements(spec, backward)
    return [each for each in found if may_alias() or not (each.config and each.config.aliased)]


def why_not_recorded(spec: ConvSpec | NormCallSpec, target: Target, backward: bool) -> str | None:
    """Returns None if the kernel has been checked on this problem, and was faster than "xla"."""
    found = recorded(spec, target, backward)
    return None if found and found[0].beats_xla else NOT_RECORDED


def vouches_for(record: Measurement, config: TileConfig, spec: ConvSpec) -> bool:
    """Returns whether a record shows that a config can be trusted with this call."""
    if record.config is None:  # A record of both passes was made with the default config.
        return True
    if spec.numerics.is_portable:  # It may be another layer's, which relied on the same features.
        return config.aliased <= record.config.aliased and config.cluster <= record.config.cluster
    return record.config == config


def choose(ranked: Sequence[Tiling], spec: ConvSpec, target: Target) -> Tiling:
    """Returns one of the tilings, which are ranked by the cost model."""
    by_config = {tiling.config: tiling for tiling in ranked}
    if (forced := forced_config.value) is not None:
        if forced not in by_config:
            raise ValueError(f"The tile config {forced} cannot run this call; force another.")
        return by_config[forced]
    records = [record for record in recorded(spec, target) if record.config]
    return next((t for r in records for t in ranked if vouches_for(r, t.config, spec)), ranked[0])
