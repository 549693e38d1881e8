"""What `jaxconv tune` tries on a case."""

import dataclasses
import functools
from typing import Any

import jax

import jaxconv
from jaxconv.dispatch import records
from jaxconv.pallas import conv, cost, gradients
from jaxconv.pallas.tiling import TileConfig, Tiling
from jaxconv.spec import conv_arguments
from jaxconv.spec.plan import Cost
from jaxconv.spec.target import Target
from jaxconv.sweep.case import Arrays, Case
from jaxconv.sweep.causal_case import CausalCase
from jaxconv.sweep.conv_case import ConvCase
from jaxconv.sweep.norm_case import NormCase
from jaxconv.sweep.transposed_case import TransposedCase
from jaxconv.testing import interpret_pallas


@dataclasses.dataclass(frozen=True)
class Candidate:
    """A forward tile config, a norm's kernel, or with `backward` the default gradient kernels.

    `cost` is the model's, and for `backward` that of the weight gradient.
    """

    case: Any
    config: TileConfig | None = None
    cost: Cost | None = None
    backward: bool = False

    @property
    def label(self) -> str:
        return "backward" if self.backward else str(self.config or "forward")

    @property
    def problem(self) -> str:
        spec = spec_of(self.case)
        return records.problem_of(spec.joined() if self.backward else spec, self.backward)


def shapes_of(case: Case) -> Arrays:
    """A stream is tuned on one chunk in its middle."""
    shapes = case.shapes()
    if isinstance(case, CausalCase):
        start = functools.partial(jaxconv.initial_history, **case.options)
        shapes["history"] = jax.eval_shape(start, shapes["x"], shapes["w"])
    return shapes


def spec_of(case: Any) -> Any:
    if isinstance(case, CausalCase):
        return conv_arguments.BUILDERS[case.OP](**case.arguments(shapes_of(case)))
    return case.spec()


def why_not_tuned(case: Case) -> str | None:
    if not isinstance(case, ConvCase | NormCase) or isinstance(case, TransposedCase):
        return "only convolutions, streams and norms are tuned"
    with interpret_pallas():  # Whether there is a GPU is asked elsewhere.
        return case.why_unsupported("pallas")


def _family(tiling: Tiling) -> TileConfig:
    """Configs that differ only in the tile's proportions run much alike."""
    return dataclasses.replace(tiling.config, rows=1, columns=tiling.config.pixels)


def _varied(ranked: list[Tiling]) -> list[Tiling]:
    """The model's best of each family. Early on comes one that needs no assumption to hold."""
    best: dict[TileConfig, Tiling] = {}
    for tiling in ranked:
        best.setdefault(_family(tiling), tiling)
    tilings = list(best.values())
    plain = next(each for each in tilings if not each.config.aliased and each.config.cluster == 1)
    return list(dict.fromkeys([*tilings[:2], plain, *tilings[2:]]))


def of(case: Any, target: Target, most: int) -> list[Candidate]:
    """The default, then the backward pass if the case checks gradients, and then other configs."""
    if isinstance(case, NormCase):
        return [Candidate(case)]
    if isinstance(case, CausalCase):
        case = dataclasses.replace(case, chunks=None)
    spec = spec_of(case)
    first, *others = (
        Candidate(case, t.config, cost.forward(t, spec.geometry.flops, target.multiprocessors))
        for t in _varied(list(conv.candidates(spec, target)))[:most]
    )
    backward = Candidate(case, None, gradients.tiling_for(spec.joined(), target).cost, True)
    return [first, *[backward] * ("gradients" in case.checks), *others]
