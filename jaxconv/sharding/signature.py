"""Which axes of a primitive's arrays are split together. An axis labelled None stays whole."""

import dataclasses
from collections.abc import Sequence

from jaxconv.spec.contract import ContractSpec
from jaxconv.spec.conv import ConvSpec
from jaxconv.spec.layout import Layout
from jaxconv.spec.norm import NormCallSpec
from jaxconv.spec.numerics import mode_of
from jaxconv.spec.summation import OPERANDS

type Labels = tuple[str | None, ...]


@dataclasses.dataclass(frozen=True)
class Signature:
    """The axis labels of a primitive's operands and results. One that no result has is summed.

    Attributes:
      groups: The label "group" is split only by a divisor of this.
    """

    operands: tuple[Labels, ...]
    results: tuple[Labels, ...]
    groups: int = 1

    def without(self, labels: set[str | None]) -> "Signature":
        def drop(arrays: tuple[Labels, ...]) -> tuple[Labels, ...]:
            return tuple(tuple(None if a in labels else a for a in each) for each in arrays)

        return Signature(drop(self.operands), drop(self.results), self.groups)

    @property
    def summed(self) -> set[str | None]:
        return set().union(*self.operands) - set().union(*self.results)


def spatial(dimension: int) -> str:
    """Returns the label of a spatial axis. All labels match `sums.conv.as_contraction`'s."""
    return f"output {dimension}"


def _conv_labels(spec: ConvSpec) -> dict[str, Labels]:
    geometry, is_grouped = spec.geometry, spec.geometry.groups > 1
    inputs, outputs = ("group", "group") if is_grouped else ("in", "out")
    positions = ("item", *map(spatial, range(geometry.rank)))
    channels = [None if is_grouped else inputs, outputs]
    if spec.is_transposed and spec.weight_layout is Layout.CHANNELS_FIRST and not is_grouped:
        channels.reverse()
    w = (*[None] * geometry.rank, *channels)
    x, y = (spec.layout.stored((*positions, each)) for each in (inputs, outputs))
    return {
        "x": x,
        "w": spec.weight_layout.stored_weights(w),
        "y": y,
        "bias": (outputs,),
        "residual": tuple(None if i in spec.residual_broadcasts else a for i, a in enumerate(y)),
        "gamma": (outputs,),
        "frequency": (outputs,),
        "history": x,
        "key": (None,),
    }


def of_conv(spec: ConvSpec) -> Signature:
    labels = _conv_labels(spec)
    whole: set[str | None] = {"in"}  # The epilogue needs whole sums.
    if spec.norm:
        whole |= {"out", "group"}
    if spec.has_history:
        whole.add(spatial(0))
    operands = tuple(labels[name] for name in spec.operand_names)
    return Signature(operands, (labels["y"],) * spec.results, spec.geometry.groups).without(whole)


def _contraction_labels(spec: ContractSpec) -> dict[str, Labels]:
    problem = spec.sum
    derived = {label for rule in problem.rules for label in (rule.name, *rule.inputs)}
    labels = {
        name: tuple(None if spec.every or a in derived else a for a in getattr(problem, name))
        for name in "xwy"
    }
    return labels | {"c": labels["y"], "alpha": (), "beta": (), "key": (None,)}


def _in_order(signature: Signature, spec: ConvSpec | ContractSpec) -> Signature:
    """Returns the signature with its summed axes unsplit, if the sum has a fixed order."""
    if mode_of(spec.numerics).has_fixed_order:
        return signature.without(signature.summed)
    return signature


def of_contraction(names: Sequence[str], spec: ContractSpec) -> Signature:
    labels = _contraction_labels(spec)
    result = (None,) if spec.every else labels["y"]
    return _in_order(Signature(tuple(labels[name] for name in names), (result,)), spec)


def of_bilinear(produce: str, spec: ConvSpec | ContractSpec) -> Signature:
    if isinstance(spec, ConvSpec):
        labels, groups = _conv_labels(spec), spec.geometry.groups
    else:
        labels, groups = _contraction_labels(spec), 1
    operands = tuple(labels[name] for name in OPERANDS[produce])
    return _in_order(Signature(operands, (labels[produce],), groups), spec)


def of_norm(spec: NormCallSpec, operands: str, results: str) -> Signature:
    """Returns a norm's signature. "x" in a string is an array like x, and "g" one like gamma."""
    axes = range(len(spec.out_shape))
    rows = tuple(None if axis == spec.channel_axis else f"row {axis}" for axis in axes)
    labels: dict[str, Labels] = {"x": rows, "g": (None,)}
    return Signature(tuple(labels[a] for a in operands), tuple(labels[a] for a in results))
