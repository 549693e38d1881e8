"""`with_numerics`: an unchanged function, with its convolutions and dots run by jaxconv."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxconv.dispatch.implementations import ImplementationName
from jaxconv.ops import arrays
from jaxconv.spec.numerics import Numerics
from jaxconv.transforms import modules, rewriter
from jaxconv.transforms.keys import Keys
from jaxconv.transforms.operations import Operation, Place, Report, Selection
from jaxconv.transforms.options import Options
from jaxconv.transforms.portable import derivatives
from jaxconv.transforms.portable.call import portably


class Rewritten[**P, R]:
    """The function that `with_numerics` returns."""

    def __init__(self, f: Callable[P, R], selection: Selection, keys: Keys) -> None:
        functools.update_wrapper(self, f, updated=())
        self._f, self._selection, self._keys = f, selection, keys

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        with derivatives.fixed() if self._selection.is_whole else contextlib.nullcontext():
            jaxpr, build = rewriter.trace(lambda: self._call_traced(args, kwargs))
        run = functools.partial(rewriter.evaluate, jaxpr, self._selection, Place())
        given = self._keys, list(jaxpr.consts)
        result, changes = build(portably(run, *given) if self._selection.is_whole else run(*given))
        modules.update(self._f, args, kwargs, changes)
        return result

    def __get__(self, instance: object, owner: type | None = None) -> "Rewritten[..., R]":
        """Binds `self`, so that `with_numerics` can decorate a method."""
        if instance is None or not inspect.isfunction(self._f):
            return self
        return Rewritten(self._f.__get__(instance, owner), self._selection, self._keys)

    def report(self, *args: P.args, **kwargs: P.kwargs) -> Report:
        """Returns what a call with these arguments would replace, and what it would leave and why.

        It only traces the function. Any array may be a `jax.ShapeDtypeStruct`.
        """

        def call() -> object:
            return self._call_traced(*jax.tree.map(_as_array, (args, kwargs)))

        found = list(self._selection.operations(rewriter.trace(call)[0].eqns, Place()))
        return Report(
            tuple(each for each in found if not each.why_left),
            tuple(each for each in found if each.why_left),
        )

    def _call_traced(self, args: Any, kwargs: Any) -> tuple[R, object]:
        # NumPy would compute the products of its own arrays out of JAX's sight.
        if any(map(_is_numpy, jax.tree.leaves((args, kwargs)))):
            args, kwargs = jax.tree.map(
                lambda each: jnp.asarray(each) if _is_numpy(each) else each,
                (args, kwargs),
                is_leaf=modules.is_module,
            )
        return modules.call_on_copies(self._f, args, kwargs)


def _is_numpy(value: object) -> bool:
    return isinstance(value, np.ndarray) and jnp.issubdtype(value.dtype, jnp.inexact)


def _as_array(value: object) -> object:
    return jnp.zeros_like(value) if isinstance(value, jax.ShapeDtypeStruct) else value


def with_numerics[**P, R](
    f: Callable[P, R],
    numerics: Numerics | None = None,
    *,
    where: Callable[[Operation], object] | None = None,
    key: jax.Array | None = None,
    implementation: ImplementationName | None = None,
) -> Rewritten[P, R]:
    """Returns f, with its convolutions and dots run by jaxconv. Shapes and dtypes stay the same.

    It finds them inside `jit`, `scan`, `while_loop`, `cond`, `checkpoint`, `shard_map` and custom
    derivatives. jaxconv's own calls get `numerics` too, unless they have set their own.

    In a portable mode, and with no `where`, it gives every other floating-point operation fixed
    bits too. The results and their derivatives are then the same on every backend.

    Args:
      f: A function or a model that `jax.jit` could trace. Its arguments may be any objects.
      numerics: Where to round, and to what. By default, only the kernels change.
      where: Takes each `Operation`, and returns whether to replace it.
      key: A random key, for stochastic rounding. Each operation and step of a loop gets its own.
      implementation: As for `conv`. It applies to the convolutions.

    Returns:
      A function like f. Its `report` method takes the same arguments, and lists the operations.
      In a portable mode it raises NotImplementedError for an operation with no portable form.
    """
    if not callable(f):
        raise TypeError(
            f"f={f!r:.60} is not callable; pass the function or model first, as in "
            "with_numerics(model, numerics)."
        )
    if where is not None and not callable(where):
        raise TypeError(
            f"where={where!r:.60} is not callable; pass a function of an Operation, such as "
            "lambda op: op.kind == 'convolution'."
        )
    options = Options.parse(numerics, implementation)
    words = arrays.key_words(key, options.numerics.rounding, ())
    keys = Keys() if words is None else Keys(words, np.uint32(0))
    return Rewritten(f, Selection(options, where), keys)
