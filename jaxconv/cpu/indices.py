"""Finds the element of an operand that a term of a `Sum` reads, as `sums/blocks.py` does in JAX."""

from collections.abc import Mapping

from jaxconv.cpu.codegen import ir
from jaxconv.cpu.codegen.ir import FLAG, INDEX, Function, Int, Value
from jaxconv.spec.geometry import Axis
from jaxconv.spec.summation import Mirror, Reader, Sum, Window
from jaxconv.sums.slots import BlockedSum, Slot


class Locator:
    """Evaluates labels, given the values of the looped ones. Each index is within its axis.

    Attributes:
      is_term: Whether the labels evaluated so far make a term of the sum.
      is_stored: Whether they also miss the zero padding.
    """

    def __init__(self, f: Function, problem: Sum, looped: Mapping[str, Int]) -> None:
        self._f, self._problem, self._looped = f, problem, looped
        self.is_term = self.is_stored = f.typed(1, FLAG)

    def index(self, label: str) -> Value:
        if (rule := self._problem.rule(label)) is None:
            return self._f.typed(self._looped[label], INDEX)
        inputs = list(map(self.index, rule.inputs))
        match rule:
            case Mirror():
                return rule.size - 1 - inputs[0]
            case Slot():
                assert isinstance(self._problem, BlockedSum)
                found, is_term = self._problem.slots.locate(*inputs)
                self.is_term &= is_term
                return found[label]
            case Window(axis=axis):
                place = inputs[0] * axis.stride + inputs[1] * axis.dilation - axis.low
                source = _source(place, axis)
                if axis.mode == "zeros" and axis.is_padded and rule.has_padding:
                    self.is_stored &= source.equals(place)
                elif axis.mode == "zeros" and axis.is_padded:
                    self.is_term &= source.equals(place)
                return source
            case Reader(axis=axis):
                element, tap, copy = inputs
                place = _place_of_copy(element, copy, axis)
                distance = place + axis.low - tap * axis.dilation
                output = _clipped(distance // axis.stride, rule.size)
                self.is_term &= _source(place, axis).equals(element)
                self.is_term &= (output * axis.stride).equals(distance)
                return output
        raise AssertionError(rule)


def may_lack_terms(problem: Sum) -> bool:
    """Returns whether some values of the looped labels may make no term."""
    return any(
        isinstance(rule, Reader) or (isinstance(rule, Window) and not rule.has_padding)
        for rule in problem.rules
    )


def _clipped(index: Value, size: int) -> Value:
    return ir.select(index < 0, 0, ir.select(index < size, index, size - 1))


def _modulo(value: Value, period: int) -> Value:
    return (value % period + period) % period


def _source(place: Value, axis: Axis) -> Value:
    """Returns the element at a place of the padded axis. Zero padding gets the nearest edge."""
    if axis.mode == "circular":
        return _modulo(place, axis.size)
    if axis.mode == "reflect":
        period = max(2 * (axis.size - 1), 1)
        turn = _modulo(place, period)
        return ir.select(turn < axis.size, turn, period - turn)
    return _clipped(place, axis.size)


def _place_of_copy(element: Value, copy: Value, axis: Axis) -> Value:
    """Returns where an element's n-th copy would be, counting from the start of the padding."""
    low = max(axis.low, 0)
    if axis.mode == "zeros":
        return element
    if axis.mode == "replicate" or axis.size == 1:
        return ir.select(element.equals(0), -low, element) + copy
    if axis.mode == "circular":
        return (element + low) % axis.size - low + copy * axis.size
    # Reflections lie at +-element, and repeat. At either end of the axis the two coincide.
    period = 2 * (axis.size - 1)
    one, other = (_modulo(side + low, period) - low for side in (element, 0 - element))
    first, second = ir.minimum(one, other), ir.maximum(one, other)
    alternating = ir.select((copy % 2).equals(0), first, second) + copy // 2 * period
    return ir.select(one.equals(other), one + copy * period, alternating)
