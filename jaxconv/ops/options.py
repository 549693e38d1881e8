"""The types of the convolutions' arguments and results."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, cast, overload

import jax

from jaxconv.spec.geometry import PaddingName

type Padding = int | PaddingName | Sequence[int | PaddingName | Sequence[int]]
type AxisNames = str | Sequence[str | Sequence[str] | None] | None
type Pair = tuple[jax.Array, jax.Array]


class _Overloads[**P, Plain, WithPrenorm](Protocol):
    @overload
    def __call__(self, *_: object, requantize: object, **__: object) -> Any: ...
    @overload
    def __call__(self, *_: object, return_prenorm: Literal[False], **__: object) -> Plain: ...
    @overload
    def __call__(self, *_: object, return_prenorm: Literal[True], **__: object) -> WithPrenorm: ...
    @overload
    def __call__(self, *_: object, return_prenorm: bool, **__: object) -> Plain | WithPrenorm: ...
    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Plain: ...


class _Requantizing[**P](Protocol):
    @overload
    def __call__(self, *_: object, requantize: object, **__: object) -> Any: ...
    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> jax.Array: ...


def requantize_overloads[**P](function: Callable[P, object]) -> _Requantizing[P]:
    """Tells type checkers that the result is an array, unless it is requantised."""
    return cast(Any, function)


def prenorm_overloads[**P](function: Callable[P, object]) -> _Overloads[P, jax.Array, Pair]:
    """Tells type checkers that the result is an array, or with `return_prenorm` a pair."""
    return cast(Any, function)


def stream_overloads[**P](f: Callable[P, object]) -> _Overloads[P, Pair, tuple[Pair, jax.Array]]:
    """Does the same for a function that also returns a history."""
    return cast(Any, f)
