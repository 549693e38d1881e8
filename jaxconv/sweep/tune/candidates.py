"""What `jaxconv tune` tries on a problem."""

import dataclasses
import functools

import jax

import jaxconv
from jaxconv.check.problems import (
    Arrays,
    CausalProblem,
    ConvProblem,
    Problem,
    RmsNormProblem,
    TransposedProblem,
)
from jaxconv.dispatch import records
from jaxconv.pallas import conv, cost, gradients
from jaxconv.pallas.tiling import TileConfig, Tiling
from jaxconv.spec import conv_arguments
from jaxconv.spec.conv import ConvSpec
from jaxconv.spec.plan import Cost
from jaxconv.spec.target import Target
from jaxconv.testing import interpret_pallas

Tunable = ConvProblem | RmsNormProblem


@dataclasses.dataclass(frozen=True)
class Candidate:
    """A forward tile config, a norm's kernel, or with `backward` the default gradient kernels.

    `cost` is the model's, and for `backward` that of the weight gradient.
    """

    problem: Tunable
    config: TileConfig | None = None
    cost: Cost | None = None
    backward: bool = False

    @property
    def label(self) -> str:
        return "backward" if self.backward else str(self.config or "forward")

    @property
    def key(self) -> str:
        """The description that its record shares with a call."""
        if isinstance(self.problem, RmsNormProblem):
            return records.problem_of(self.problem.spec())
        spec = spec_of(self.problem)
        return records.problem_of(spec.joined() if self.backward else spec, self.backward)


def shapes_of(problem: Problem) -> Arrays:
    """Returns the shapes of the inputs. A stream is tuned on one chunk that has a history."""
    shapes = problem.shapes()
    if isinstance(problem, CausalProblem):
        start = functools.partial(jaxconv.initial_history, **problem.options)
        shapes["history"] = jax.eval_shape(start, shapes["x"], shapes["w"])
    return shapes


def spec_of(problem: ConvProblem) -> ConvSpec:
    """Returns the spec of the call that is tuned."""
    if isinstance(problem, CausalProblem):
        return conv_arguments.BUILDERS[problem.OP](**problem.arguments(shapes_of(problem)))
    return problem.spec()


def why_not_tuned(problem: Problem) -> str | None:
    if not isinstance(problem, Tunable) or isinstance(problem, TransposedProblem):
        return "only convolutions, streams and norms are tuned"
    with interpret_pallas():  # Whether there is a GPU is asked elsewhere.
        return problem.why_unsupported("pallas")


def _family(tiling: Tiling) -> TileConfig:
    """Returns what configs share if only their tiles' proportions differ, as they run alike."""
    return dataclasses.replace(tiling.config, rows=1, columns=tiling.config.pixels)


def _varied(ranked: list[Tiling]) -> list[Tiling]:
    """Returns the model's best of each family. An early one has no aliasing and no cluster."""
    best: dict[TileConfig, Tiling] = {}
    for tiling in ranked:
        best.setdefault(_family(tiling), tiling)
    tilings = list(best.values())
    plain = next(each for each in tilings if not each.config.aliased and each.config.cluster == 1)
    return list(dict.fromkeys([*tilings[:2], plain, *tilings[2:]]))


def of(problem: Tunable, target: Target, most: int) -> list[Candidate]:
    """Returns the default, the backward pass if gradients are checked, and then other configs."""
    if isinstance(problem, RmsNormProblem):
        return [Candidate(problem)]
    if isinstance(problem, CausalProblem):
        problem = dataclasses.replace(problem, chunks=None)
    spec = spec_of(problem)
    first, *others = (
        Candidate(problem, t.config, cost.forward(t, spec.geometry.flops, target.multiprocessors))
        for t in _varied(list(conv.candidates(spec, target)))[:most]
    )
    if "gradients" not in problem.checks or spec.numerics.is_portable:
        return [first, *others]
    backward = Candidate(problem, None, gradients.tiling_for(spec.joined(), target).cost, True)
    return [first, backward, *others]
