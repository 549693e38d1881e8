"""The kinds of problem. Sweeps, `verify` and `generate` all work from this table."""

from jaxconv.check.problems.base import Arrays, Keywords, Problem, SumProblem
from jaxconv.check.problems.causal_conv import CausalProblem
from jaxconv.check.problems.causal_conv_transpose import CausalTransposedProblem
from jaxconv.check.problems.contraction import ContractionProblem
from jaxconv.check.problems.conv import ConvProblem
from jaxconv.check.problems.conv_transpose import TransposedProblem
from jaxconv.check.problems.gradient import GradientProblem
from jaxconv.check.problems.im2col import Im2colProblem
from jaxconv.check.problems.norms import GroupNormProblem, NormProblem, RmsNormProblem

__all__ = [
    "KINDS",
    "OPS",
    "Arrays",
    "CausalProblem",
    "CausalTransposedProblem",
    "ContractionProblem",
    "ConvProblem",
    "GradientProblem",
    "GroupNormProblem",
    "Im2colProblem",
    "Keywords",
    "NormProblem",
    "Problem",
    "RmsNormProblem",
    "SumProblem",
    "TransposedProblem",
]

# By the heading of their tables in a config.
KINDS: dict[str, type[Problem]] = {
    "case": ConvProblem,
    "conv_transpose": TransposedProblem,
    "causal_conv": CausalProblem,
    "causal_conv_transpose": CausalTransposedProblem,
    "rms_norm": RmsNormProblem,
    "group_norm": GroupNormProblem,
    "contraction": ContractionProblem,
    "im2col": Im2colProblem,
}
# By the name of jaxconv's function.
OPS = {{"case": "conv", "contraction": "contract"}.get(name, name): k for name, k in KINDS.items()}
