"""Rewrites the gradient through a zero-padded window as a window, so no work is wasted.

With dilation 1, write a place in the padded axis as block * stride + phase. It is read by the taps
step * stride + phase, of the outputs block - step. With stride 1 there is one phase, and the
outputs are a dilation apart. Other windows keep their `Reader`, which tries every tap.
"""

import dataclasses

import jax
from jax import lax

from jaxconv.spec import symbolic
from jaxconv.spec.geometry import Axis
from jaxconv.spec.summation import Mirror, Reader, Sum, Window
from jaxconv.xla import padding, storage


def _readers(problem: Sum) -> list[Reader]:
    """Returns the `Reader` rules that can be split by phase."""
    return [
        rule
        for rule in problem.rules
        if isinstance(rule, Reader)
        and rule.axis.mode == "zeros"
        and 1 in (rule.axis.stride, rule.axis.dilation)
        and not symbolic.surely_above(rule.axis.stride, rule.axis.size)
        and not symbolic.is_any(rule.axis.low, rule.axis.kernel)
        and problem.rule(rule.inputs[1]) is None
    ]


def by_phase(problem: Sum, *, keep_order: bool) -> Sum:
    """Returns the same sums, arranged by phase. `crop` restores the original arrangement.

    Unless it must `keep_order`, it takes the taps backwards, so that the outputs that it reads run
    forwards and their overlaps can be shared.
    """
    for reader in _readers(problem):
        problem = _split(problem, reader, keep_order)
    return problem


def _split(problem: Sum, reader: Reader, keep_order: bool) -> Sum:
    (element, tap, copy), axis = reader.inputs, reader.axis
    block, phase, step, back = (
        f"{part} of {element}" for part in ("block", "phase", "step", "reverse step")
    )
    first_block, first_phase = divmod(axis.low, axis.stride)
    blocks, steps = -(-(first_phase + axis.size) // axis.stride), -(-axis.kernel // axis.stride)
    reach = (steps - 1) * axis.dilation
    low, high = reach - first_block, blocks + first_block - reader.size
    outputs = Axis(reader.size, steps, 1, axis.dilation, low, high)
    taps = Axis(axis.kernel, axis.stride, axis.stride, high=steps * axis.stride - axis.kernel)
    looped, mirrored = (step, back) if keep_order else (back, step)
    rules = (
        *(rule for rule in problem.rules if rule != reader),
        Mirror(mirrored, steps, (looped,)),
        Window(reader.name, reader.size, (block, back), outputs, has_padding=False),
        Window(tap, axis.kernel, (step, phase), taps, has_padding=False),
    )
    new = {element: {block: blocks, phase: axis.stride}, tap: {looped: steps}, copy: {}}
    return dataclasses.replace(
        problem,
        loops=tuple(
            loop for label, size in problem.loops for loop in new.get(label, {label: size}).items()
        ),
        y=tuple(part for label in problem.y for part in new.get(label, [label])),
        rules=rules,
        taps=tuple(looped if label == tap else label for label in problem.taps),
    )


def crop(array: jax.Array, problem: Sum) -> jax.Array:
    """Returns the result of `problem`, given that of `by_phase(problem)`."""
    axes = {reader.inputs[0]: reader.axis for reader in _readers(problem)}
    starts = [axes[label].low % axes[label].stride if label in axes else 0 for label in problem.y]

    def copy(array: jax.Array, _: None) -> jax.Array:
        for position, label in enumerate(problem.y):
            if label in axes:
                array = lax.collapse(array, position, position + 2)
        return padding.cropped(array, starts, problem.shape(problem.y))

    return storage.read(copy, array, None) if axes else array
