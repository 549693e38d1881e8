"""`stream`: a function of a whole signal, run on one chunk at a time."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr

from jaxconv.numerics.arithmetic import Arrays
from jaxconv.ops import arrays
from jaxconv.spec import checks, symbolic
from jaxconv.transforms.streams import resizing, run
from jaxconv.transforms.streams.run import Run, State
from jaxconv.transforms.streams.schedule import Schedule
from jaxconv.transforms.streams.tracing import Model


class Stream:
    """The object that `stream` returns. For a pytree of signals, each attribute is a pytree too.

    Attributes:
      delay: How many output steps, all zeros, come before the first of `f(whole)`.
      receptive_field: The most consecutive input steps that one output step depends on.
      chunk_multiple: `step` takes a chunk whose length is any multiple of this.
      min_length: The least length of a whole signal, such as reflected padding needs.
      output_axis: The time axis of the results.
    """

    def __init__(self, model: Model, remainder: int) -> None:
        self._model, self._remainders = model, (remainder,) * len(model.examples)
        inputs, outputs, self._results = model.graph(self._remainders)
        self._schedule = schedule = Schedule(inputs, outputs)
        self._multiples = list(map(schedule.rate, inputs))
        self._programs = {self._remainders: _Program(schedule)}
        self._blank = jax.eval_shape(functools.partial(run.blank_state, schedule))
        self._jitted_step = jax.jit(self._step)
        least = schedule.least_units()
        self.delay: Any = self._results.unflatten(schedule.delays)
        self.receptive_field: Any = model.tree.unflatten(schedule.receptive_fields())
        self.chunk_multiple: Any = model.tree.unflatten(self._multiples)
        self.min_length: Any = model.tree.unflatten(least * n + remainder for n in self._multiples)
        self.output_axis: Any = self._results.unflatten(each.axis for each in outputs)

    def __repr__(self) -> str:
        names = ("delay", "receptive_field", "chunk_multiple")
        return f"Stream({', '.join(f'{name}={getattr(self, name)}' for name in names)})"

    def init(self) -> State:
        """Returns the state before the first chunk: a pytree whose shapes never change."""
        program = self._programs[self._remainders]
        return program.init(program.constants)

    def step(self, state: State, chunk: Any) -> tuple[State, Any]:
        """Returns the next state, and the next steps of the output.

        Args:
          state: What `init` or the last `step` returned.
          chunk: Like the example, but its length may be any multiple of `chunk_multiple`.
        """
        return self._jitted_step(self._programs[self._remainders].constants, state, chunk)

    def _step(self, constants: Arrays, state: State, chunk: Any) -> tuple[State, Any]:
        """Checks the arguments only as it is traced, so that a call costs no time in Python."""
        chunks, lengths = self._read("chunk", chunk, state)
        units = lengths[0] // self._multiples[0]
        if lengths != [units * each for each in self._multiples]:
            raise ValueError(
                f"chunk has length {self._model.tree.unflatten(lengths)}; pass a multiple of "
                f"{self.chunk_multiple}. Only the last chunk may have another length: give that "
                "one to flush."
            )
        step = Run(self._schedule, constants, state, chunks, units)
        return step.next_state(), self._results.unflatten(step.outputs())

    def flush(self, state: State, last_chunk: Any = None) -> Any:
        """Returns the rest of the output, now that the signal has ended.

        Args:
          state: What the last `step` returned.
          last_chunk: The end of the signal, of any length, if `step` has not had all of it.
        """
        if last_chunk is None:
            last_chunk = self._model.tree.unflatten(each.zeros(0) for each in self._schedule.inputs)
        chunks, lengths = self._read("last_chunk", last_chunk, state)
        sizes = list(zip(lengths, self._remainders, self._multiples, strict=True))
        units = max(min((length - rest) // multiple for length, rest, multiple in sizes), 0)
        program = self._ending(tuple(length - units * multiple for length, _, multiple in sizes))
        position, multiple = state["position"], self._multiples[0]
        is_known = not isinstance(position, jax.core.Tracer)
        if is_known and (missing := program.least_units - units - int(position)) > 0:
            raise ValueError(
                f"The signal has {int(position) * multiple + lengths[0]} steps, which is too few "
                f"for f's windows and padding; give it {missing * multiple} more, or call f whole."
            )
        return self._results.unflatten(program.flush(program.constants, state, chunks, units))

    def _read(self, name: str, chunk: Any, state: State) -> tuple[Arrays, list[int]]:
        """Returns a chunk's arrays and their lengths, having checked them and the state."""
        leaves, tree = jax.tree.flatten(chunk)
        if tree != self._model.tree:
            raise TypeError(f"{name} is {tree}; pass {self._model.tree}, as example_chunk was.")
        chunks = [arrays.as_array(name, each) for each in leaves]
        lengths = []
        for array, signal in zip(chunks, self._schedule.inputs, strict=True):
            steps = array.shape[signal.axis] if array.ndim == signal.type.ndim else 0
            is_like = array.shape == signal.shape(steps) and array.dtype == signal.type.dtype
            if not is_like or symbolic.is_any(steps):
                raise ValueError(
                    f"{name} is {array.dtype}{list(array.shape)}; pass {signal.type.dtype}"
                    f"{list(signal.shape(signal.rate))}, as example_chunk was, or that with "
                    f"another fixed length on axis {signal.axis}."
                )
            lengths.append(steps)
        if _types(state) != _types(self._blank):
            raise ValueError(
                f"state={state!r:.60} is not one of this stream's; pass what its init or its step "
                "returned, and then the chunk."
            )
        return chunks, lengths

    def _ending(self, remainders: tuple[int, ...]) -> "_Program":
        """Returns the program for a signal with these lengths left after its whole chunks."""
        if remainders in self._programs:
            return self._programs[remainders]
        program = _Program(Schedule(*self._model.graph(remainders)[:2], like=self._schedule))
        # It can go on from the state only if it would have taken the same steps.
        taken = self._programs[self._remainders].first_step()
        if not program.schedule.is_possible or str(own := program.first_step()) != str(taken):
            left, multiple = remainders[0], self._multiples[0]
            raise ValueError(
                f"The signal's length is {left} more than a multiple of {multiple}, and f treats "
                "such a signal otherwise than the one that was streamed, as strided 'same' padding "
                f"does. Pass remainder={left} to stream, or pad the signal."
            )
        if not all(map(resizing.are_equal, zip(own.consts, taken.consts, strict=True))):
            raise ValueError("f's weights have changed since the stream was made; make a new one.")
        return self._programs.setdefault(remainders, program)


def _types(state: object) -> object:
    leaves, tree = jax.tree.flatten(state)
    return tree, [(getattr(each, "shape", None), getattr(each, "dtype", None)) for each in leaves]


class _Program:
    """A schedule's start and end, compiled. They take its constants, so as not to copy them."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.least_units = schedule, schedule.least_units()
        with jax.ensure_compile_time_eval():
            self.constants = [jnp.asarray(each.array) for each in schedule.constants]
        self.init = jax.jit(self._init)
        self.flush = jax.jit(self._flush, static_argnums=3)

    def _silence(self, units: int) -> Arrays:
        return [each.zeros(units * self.schedule.rate(each)) for each in self.schedule.inputs]

    def _init(self, constants: Arrays) -> State:
        state, units = run.blank_state(self.schedule), self.schedule.warm_up
        if not units:
            return state
        warm_up = Run(self.schedule, constants, state, self._silence(units), units, is_warm_up=True)
        return warm_up.next_state()

    def _flush(self, constants: Arrays, state: State, chunks: Arrays, units: int) -> Arrays:
        return Run(self.schedule, constants, state, chunks, units, is_last=True).outputs()

    def first_step(self) -> Jaxpr:
        def step() -> object:
            state = self._init(self.constants)
            first = Run(self.schedule, self.constants, state, self._silence(1), 1)
            return first.next_state(), first.outputs()

        return jax.make_jaxpr(step)()


def stream(
    f: Callable[[Any], Any], example_chunk: Any, axis: int = 1, *, remainder: int = 0
) -> Stream:
    """Returns a stream that computes f one chunk at a time, in constant memory.

    The results of `step` on each chunk, and then of `flush`, joined and less the first `delay`
    steps, are f of the whole signal.

    Args:
      f: A function or a model that maps a whole signal of any length to a whole signal. It may
        hold convolutions, pooling, anything that keeps steps apart, and moves that keep them in
        order.
      example_chunk: An array or a `jax.ShapeDtypeStruct`, or a pytree of them. Only shapes and
        types are read. The product of f's strides must divide the length.
      axis: Its time axis.
      remainder: What the whole signal's length leaves after its whole chunks, if f depends on that.
        A video VAE that takes only 4n + 1 frames needs 1.

    Raises:
      ValueError: f has an operation that cannot run on chunks, which the message names.
    """
    if not callable(f):
        raise TypeError(
            f"f={f!r:.60} is not callable; pass the function or model first, as in "
            "stream(model, chunk)."
        )
    leaves, tree = jax.tree.flatten(example_chunk)
    examples = list(map(_type_of, leaves))
    axes = _time_axes(axis, examples)
    return Stream(Model(f, tree, examples, axes), checks.integer("remainder", remainder, least=0))


def _type_of(leaf: object) -> jax.core.ShapedArray:
    is_type = isinstance(leaf, jax.ShapeDtypeStruct)
    return jax.typeof(leaf if is_type else arrays.as_array("example_chunk", leaf))


def _time_axes(axis: object, examples: Sequence[jax.core.ShapedArray]) -> list[int]:
    if not checks.is_integer(axis):
        raise TypeError(f"axis={axis!r}; pass the number of the time axis.")
    if not examples:
        raise ValueError(
            "example_chunk holds no array; pass a chunk like those that step will get."
        )
    for each in examples:
        if not -each.ndim <= axis < each.ndim:
            raise ValueError(
                f"axis={axis} is not an axis of example_chunk, whose shape is {each.shape}; pass "
                "the number of its time axis."
            )
        if symbolic.is_any(each.shape[axis]) or each.shape[axis] == 0:
            raise ValueError(
                f"example_chunk has length {each.shape[axis]} on axis={axis}; pass a fixed length "
                "of at least 1."
            )
    return [int(axis) % each.ndim for each in examples]
