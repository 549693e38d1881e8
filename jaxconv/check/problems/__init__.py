"""The kinds of problem. Sweeps, `verify` and `generate` all work from this table."""

from jaxconv.check.problems.base import Arrays, Keywords, Problem, SumProblem
from jaxconv.check.problems.causal_conv import CausalProblem
from jaxconv.check.problems.contraction import ContractionProblem
from jaxconv.check.problems.conv import ConvProblem
from jaxconv.check.problems.conv_transpose import TransposedProblem
from jaxconv.check.problems.rms_norm import NormProblem

__all__ = [
    "KINDS",
    "Arrays",
    "CausalProblem",
    "ContractionProblem",
    "ConvProblem",
    "Keywords",
    "NormProblem",
    "Problem",
    "SumProblem",
    "TransposedProblem",
]

# By the heading of their tables in a config.
KINDS: dict[str, type[Problem]] = {
    "case": ConvProblem,
    "conv_transpose": TransposedProblem,
    "causal_conv": CausalProblem,
    "rms_norm": NormProblem,
    "contraction": ContractionProblem,
}
