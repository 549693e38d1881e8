"""Which tile config a call gets: one that is forced, the best on record, or else the model's."""

import os
from collections.abc import Sequence

import jax

from jaxconv.pallas import records
from jaxconv.pallas.records import Record
from jaxconv.pallas.target import Target
from jaxconv.pallas.tiling import Tiling
from jaxconv.spec.conv import ConvSpec
from jaxconv.spec.norm import RmsNormSpec

# A `TileConfig` for the tuner to try. It is part of jit's cache key.
forced_config = jax.make_user_context(None)


def may_alias() -> bool:
    return os.environ.get("JAXCONV_NO_ALIASING", "") in ("", "0")


def recorded(spec: ConvSpec | RmsNormSpec, target: Target, backward: bool = False) -> list[Record]:
    """The candidates that passed on this GPU, fastest first."""
    if target.device_kind is None:
        return []
    found = records.passed(target.device_kind).get(records.problem_of(spec, backward), [])
    return [each for each in found if may_alias() or not (each.config and each.config.aliased)]


def choose(ranked: Sequence[Tiling], spec: ConvSpec, target: Target) -> Tiling:
    by_config = {tiling.config: tiling for tiling in ranked}
    if (forced := forced_config.value) is not None:
        if forced not in by_config:
            raise ValueError(f"The tile config {forced} cannot run this call; force another.")
        return by_config[forced]
    configs = (record.config for record in recorded(spec, target))
    return next((by_config[config] for config in configs if config in by_config), ranked[0])
