"""Faults in the scales and zero points of a quantised problem."""

from collections.abc import Iterator

import numpy as np

from jaxconv.check.diagnosis.hypothesis import Cause, Hypothesis
from jaxconv.check.problems import ConvProblem, Problem
from jaxconv.check.problems.quantization import Stated
from jaxconv.oracle.rounding import store, widen


def hypotheses(problem: Problem) -> Iterator[Hypothesis]:
    """Yields the missing ones first, as a result that saturates may fit several."""
    of_parts = (each for own in problem.quantized.values() for each in _of_parts(problem, own))
    yield from sorted(of_parts, key=lambda each: not each.cause.kind.endswith("missing"))
    both = [f"{role}_scale" for role in problem.operand_names]
    if problem.arrays.keys() >= {*both} and both:
        ones = {name: np.ones_like(problem.arrays[name]) for name in both}
        cause = Cause("scale missing", f"neither {' nor '.join(both)} is applied")
        yield Hypothesis(cause, problem.with_arrays(ones))
    if isinstance(problem, ConvProblem) and problem.quantized:
        yield from _of_padding(problem)
        yield from _of_bias(problem)


def is_all_zero_point(problem: Problem, output: np.ndarray) -> bool:
    """Returns whether y has shrunk to its zero point, which no fresh buffer would hold."""
    point = problem.arrays.get("y_zero_point")
    return point is not None and point.size == 1 and bool(point and (output == point.item()).all())


def _misplaced(part: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the usual ways to read scales or zero points from the wrong place."""
    varied = [axis for axis, size in enumerate(part.shape) if size > 1]
    if varied:
        yield "every value gets the first", np.broadcast_to(part.flat[0], part.shape)
    if varied[1:]:
        yield "they are read transposed", part.reshape(part.shape[::-1]).T
        yield "they are read transposed", part.T.reshape(part.shape)
    for axis in varied:
        size, places = part.shape[axis], np.arange(part.shape[axis])
        for period in 2 ** np.arange((size - 1).bit_length()):
            detail = f"along axis {axis}, place i gets entry i % {period}"
            yield detail, part.take(places % period, axis)
        for sign, shift in (("+", 1), ("-", -1)):
            detail = f"along axis {axis}, place i gets entry i {sign} 1"
            yield detail, part.take(places + shift, axis, mode="wrap")
            yield detail, part.take(places + shift, axis, mode="clip")


def _of_parts(problem: Problem, own: Stated) -> Iterator[Hypothesis]:
    for part in own.parts:
        name, noun = f"{own.role}_{part}", "zero point" if part == "zero_point" else "scale"
        array = problem.arrays[name]

        def other(kind: str, detail: str, values: np.ndarray, name: str = name) -> Hypothesis:
            return Hypothesis(Cause(kind, detail), problem.with_arrays({name: values}))

        neutral = np.full(array.shape, noun == "scale", int)
        yield other(f"{noun} missing", f"{name} is not applied", store(neutral, array.dtype.name))
        for detail, values in _misplaced(array):
            yield other(f"{noun} misplaced", f"of {name}, {detail}", values)
        if noun == "scale":
            inverse = store(1 / widen(array), "float32")
            if (np.isfinite(inverse) & (inverse > 0)).all():
                yield other("scale misplaced", f"{name} is applied as its reciprocal", inverse)


def _of_padding(problem: ConvProblem) -> Iterator[Hypothesis]:
    spec, own = problem.spec(), problem.quantized.get("x")
    if type(problem) is not ConvProblem or own is None or "zero_point" not in own.parts:
        return
    axes, places = spec.geometry.axes, spec.layout.data_axes(len(own.shape))[1:-1]
    is_uniform = all(each.shape[axis] == 1 for each in own.parts.values() for axis in places)
    extra = [(max(a.low, 0), max(a.high, 0)) if a.mode == "zeros" else (0, 0) for a in axes]
    if not (is_uniform and any(map(any, extra))):
        return
    pairs = list(zip(axes, extra, strict=True))
    other = problem.changed(
        size=[axis.size + sum(each) for axis, each in pairs],
        padding=[(axis.low - low, axis.high - high) for axis, (low, high) in pairs],
    )
    x = np.pad(problem.arrays["x"], spec.layout.stored([(0, 0), *extra, (0, 0)]))
    detail = "x is padded with the integer 0, but the real value zero is x_zero_point"
    yield Hypothesis(Cause("wrong zero in the padding", detail), other.with_arrays({"x": x}))


def _of_bias(problem: ConvProblem) -> Iterator[Hypothesis]:
    if (bias := problem.arrays.get("bias")) is None:
        return
    call = problem.oracle(np.zeros(1, int))
    if call.scaling is None or (scale := call.scaling.scale_at(call.flat_index)) is None:
        return
    detail, real = "the scales are applied after the bias is added", widen(bias) * scale[0]
    if call.scaling.integer_bias is not None:
        detail, real = "the scales are applied before the integer bias is added", widen(bias)
    other = problem.changed(bias="float32").with_arrays({"bias": store(real, "float32")})
    yield Hypothesis(Cause("scale misplaced", detail), other)
