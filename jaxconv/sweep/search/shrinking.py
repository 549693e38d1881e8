"""Makes a failing shape smaller for as long as the kernel fails in the same way."""

import contextlib
from collections.abc import Iterator

from jaxconv.check.errors import InputError
from jaxconv.sweep.search import shapes
from jaxconv.sweep.search.kernels import Failure, Kernel
from jaxconv.sweep.search.space import OPTIONS, Shape, Space, Variable, least


def shrink(
    space: Space, kernel: Kernel, shape: Shape, failure: Failure
) -> Iterator[tuple[Shape, Failure]]:
    """Yields ever smaller shapes that fail alike. Shapes are ordered as their values are."""
    tried = set()

    def step(shape: Shape, variables: list[Variable]) -> tuple[Shape, Failure] | None:
        for candidate in _candidates(space, shape, variables):
            values = tuple(candidate.values())
            if values >= tuple(shape.values()) or values in tried:
                continue
            tried.add(values)
            try:
                space.check(candidate)
            except InputError:
                continue
            result = kernel.run(space.problem(candidate))
            if isinstance(result, Failure) and result.sort == failure.sort:
                return candidate, result
        return None

    before = None
    while shape != before:
        before = shape
        for variables in _variable_sets(space):
            while found := step(shape, variables):
                shape = found[0]
                yield found


def _variable_sets(space: Space) -> Iterator[list[Variable]]:
    """Yields what to lower together: all options, then each key's entries, then each alone.

    Large steps come first, because each crash or hang is slow. They also keep a filter square.
    """
    if options := [each for each in space.variables if each[0] in OPTIONS]:
        yield options
    for key in dict.fromkeys(key for key, _ in space.variables):
        entries = [each for each in space.variables if each[0] == key]
        yield entries
        yield from ([each] for each in entries)


def _candidates(space: Space, shape: Shape, variables: list[Variable]) -> Iterator[Shape]:
    """Yields shapes in which these variables are lower, the lowest first.

    A fault may depend on the input's size or on the output's, so each is kept in turn.
    """
    by_output = space.input_to_output(shape)
    largest = max(each[variable] for each in (shape, by_output) for variable in variables)
    for limit in _values_below(largest):
        for start in (by_output, shape):
            for lowered in _lowered(space, start, variables, limit):
                with contextlib.suppress(InputError):
                    yield _shortest_input(space, lowered) if start is by_output else lowered


def _shortest_input(space: Space, by_output: Shape) -> Shape:
    """Returns `output_to_input`'s shape, less the elements that a stride leaves unread."""
    shape = space.output_to_input(by_output)
    for axis in (each for each in shape if each[0] == "size"):
        with contextlib.suppress(InputError):
            while space.input_to_output(shorter := shape | {axis: shape[axis] - 1}) == by_output:
                shape = shorter
    return shape


def _lowered(space: Space, shape: Shape, variables: list[Variable], limit: int) -> Iterator[Shape]:
    """Yields the shape with these variables at most `limit`, and then with a product kept."""
    lowered = shape | {each: max(min(shape[each], limit), least(each)) for each in variables}
    if lowered == shape:
        return
    yield lowered
    if limit == 1 and len(variables) == 1:  # A batch of 5 with 13 positions becomes 1 with 65.
        for *others, last in space.factors:
            if variables[0] in others:
                yield lowered | {last: shape[last] * shape[variables[0]]}


def _values_below(value: int) -> list[int]:
    """Returns small values, tile edges, and a bisection towards `value`, in rising order.

    Bisection alone would not do: a kernel that fails at 17 and 33 may pass at all sizes between.
    """
    bisection = (value - (value >> shift) for shift in range(1, value.bit_length()))
    return sorted(each for each in {*range(8), *shapes.EDGES, *bisection} if each < value)
