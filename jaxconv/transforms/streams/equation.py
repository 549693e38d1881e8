"""`Equation`: one equation as it was traced at two lengths, with its operands' nodes."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, TypeGuard

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn

from jaxconv import jax_internals
from jaxconv.numerics.arithmetic import Arrays
from jaxconv.transforms import rewriter, source_lines
from jaxconv.transforms.portable.call import portably
from jaxconv.transforms.streams import resizing
from jaxconv.transforms.streams.graph import Kind, Node, Reach, Signal, Value
from jaxconv.transforms.streams.resizing import Pair

MIXES_TIME = "it mixes values from all along the time axis"
# Slices and padding of a signal that is shorter than this may be cut short by its ends.
_LEAST_TRACED_STEPS = 128


class NotStreamableError(ValueError):
    """A rule's reason for refusing an equation."""


class ChunkLengthError(NotStreamableError):
    """A stride does not divide the chunk. It divides one that is `factor` times as long."""

    def __init__(self, message: str, factor: int) -> None:
        super().__init__(message)
        self.factor = factor


class TraceTooShortError(NotStreamableError):
    """The signal that the function was traced on is too short for its windows or strides."""


class RefusedError(NotStreamableError):
    """A rule's reason, with the equation that it refused."""

    def __init__(self, equation: "Equation", reason: ValueError) -> None:
        super().__init__(equation, reason)
        self.equation, self.reason = equation, reason

    def __str__(self) -> str:
        return f"stream cannot run {self.equation} on chunks, because {self.reason}."


def is_from_short_trace(error: object) -> TypeGuard[RefusedError]:
    return isinstance(error, RefusedError) and isinstance(error.reason, TraceTooShortError)


@dataclasses.dataclass(frozen=True)
class Operand:
    """One array of the function.

    Attributes:
      found: Its node, or why it has none. That is an error only if a result needs the node.
      concrete: If it does not depend on the input, returns its value in trace 0 or 1.
    """

    found: Node | NotStreamableError
    concrete: Callable[[int], Any] | None = None

    @property
    def node(self) -> Node:
        if isinstance(self.found, NotStreamableError):
            raise self.found
        return self.found


@dataclasses.dataclass(frozen=True)
class Context:
    """Where a jaxpr is in the function.

    Attributes:
      chunks: The example chunks in the shorter trace's input. The longer one has one more.
      follow: Takes two jaxprs, their operands and a context, and returns their results.
      enclosing: The equations around it, from the innermost.
      is_portable: Whether `with_numerics` has fixed the bits of all of it.
    """

    chunks: int
    follow: Callable[[Pair[Jaxpr], Sequence[Operand], "Context"], list[Operand]]
    enclosing: tuple[JaxprEqn, ...] = ()
    is_portable: bool = False


@dataclasses.dataclass(frozen=True)
class Equation:
    pair: Pair[JaxprEqn]
    operands: Sequence[Operand]
    context: Context

    def __str__(self) -> str:
        name = getattr(self.params.get("spec"), "function", self.name.removeprefix("jaxconv_"))
        return f"{name} (at {source_lines.users_line((self.pair[0], *self.context.enclosing))})"

    @property
    def name(self) -> str:
        return self.pair[0].primitive.name

    @property
    def params(self) -> dict[str, Any]:
        return self.pair[0].params

    @property
    def nodes(self) -> list[Node]:
        return [operand.node for operand in self.operands]

    @property
    def result_types(self) -> list[ShapedArray]:
        return resizing.types_of(self.pair[0].outvars)

    def same[T](self, of_equation: Callable[[JaxprEqn], T]) -> T:
        """Returns a property of the equation that must not depend on the length."""
        return resizing.between(of_equation(self.pair[0]), of_equation(self.pair[1]), None)

    def sizes(self, output: int = 0) -> dict[int, tuple[int, int]]:
        """Returns the two sizes of each axis of a result that grows with the input."""
        shapes = (getattr(each.outvars[output].aval, "shape", ()) for each in self.pair)
        return {axis: (a, b) for axis, (a, b) in enumerate(zip(*shapes, strict=True)) if a != b}

    def signal(self, kind: Kind, output: int = 0, rate: int | None = None, **fields: Any) -> Signal:
        """Returns the node for a result. With a `rate`, its axis may hold time several times."""
        if len(sizes := self.sizes(output)) != 1:
            raise NotStreamableError(f"{MIXES_TIME}, as attention does" if sizes else MIXES_TIME)
        ((axis, (shorter, longer)),) = sizes.items()
        rate = rate or longer - shorter
        folds = (longer - shorter) // rate
        if rate <= 0 or folds * rate != longer - shorter or shorter % folds:
            raise resizing.DependsOnLengthError
        if rate * self.context.chunks < _LEAST_TRACED_STEPS:
            raise TraceTooShortError("the strides before it leave almost nothing of a signal")
        if any(each.needs_end for each in fields.get("values", ())):
            raise NotStreamableError("it needs the end of the signal before its beginning")
        return Signal(
            type=self.result_types[output],
            output=output,
            kind=kind,
            axis=axis,
            rate=rate,
            extra=shorter // folds - rate * self.context.chunks,
            folds=folds,
            **fields,
        )

    def signals(self, kind: Kind, **fields: Any) -> list[Node]:
        return [self.signal(kind, i, **fields) for i in range(len(self.result_types))]

    def check_windows(self, source: Signal, reach: Reach) -> None:
        """Raises an error unless each chunk of the source gives a whole number of outputs."""
        if source.folds > 1:
            raise NotStreamableError("its axis holds time together with the batch or another axis")
        if (factor := Fraction(source.rate * reach.spacing, reach.stride).denominator) > 1:
            raise ChunkLengthError(f"it has a stride of {reach.stride}", factor)

    def _run(self, function: Callable[..., Arrays], operands: Sequence[Any]) -> Arrays:
        with jax_internals.settings_of(self.pair[0]):
            return (
                portably(function, *operands) if self.context.is_portable else function(*operands)
            )

    def bind(self, *operands: Any, **changes: Any) -> Arrays:
        """Applies the primitive, with any parameters changed."""
        return self._run(functools.partial(rewriter.bind, self.pair[0], **changes), operands)

    def bind_for(self, like: Signal, steps: int, operands: Sequence[Any]) -> Arrays:
        """Applies the primitive with every size changed as if this signal had so many steps."""
        fraction = Fraction(steps - like.extra, like.rate) - self.context.chunks
        return self._run(functools.partial(resizing.apply, self.pair, fraction), operands)

    def values(self) -> list[Node]:
        """Returns the nodes for results that are computed from values alone."""
        self.same(lambda equation: equation.params)
        inputs = tuple(each for each in self.nodes if isinstance(each, Value))

        def compute(run: Any) -> Arrays:
            return self.bind(*map(run.value, inputs))

        needs_end = any(each.needs_end for each in inputs)
        return [
            Value(type=each, compute=compute, output=i, values=inputs, needs_end=needs_end)
            for i, each in enumerate(self.result_types)
        ]

    def concrete(self, operand: int) -> list[np.ndarray]:
        """Returns an operand's value in each trace."""
        if (concrete := self.operands[operand].concrete) is None:
            raise NotStreamableError("it chooses steps by indices that are not constants")
        return [np.asarray(concrete(trace)) for trace in (0, 1)]

    def inside(
        self, jaxprs: Pair[Jaxpr], operands: Sequence[Operand], **changes: Any
    ) -> list[Operand]:
        """Returns the results of jaxprs that this equation calls."""
        enclosing = (self.pair[0], *self.context.enclosing)
        context = dataclasses.replace(self.context, enclosing=enclosing, **changes)
        return self.context.follow(jaxprs, operands, context)

    def as_function(self, function: Callable[..., Any], count: int | None = None) -> list[Operand]:
        """Returns the results of `function(trace, *operands[:count])`, for trace 0 and 1."""
        jaxprs = [
            jax.make_jaxpr(functools.partial(function, trace))(
                *resizing.types_of(each.invars[:count])
            )
            for trace, each in enumerate(self.pair)
        ]
        return self.inside(jaxprs, self.operands[:count])
