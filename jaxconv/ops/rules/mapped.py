"""A primitive that holds a call and the `vmap`s around it, until it is differentiated or lowered.

If `vmap` looped, or copied an array that its items share, JAX would round each item's gradient and
then add them up. Here the call is differentiated first and mapped second, so each such gradient
is one sum over all the items.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxconv import jax_internals
from jaxconv.numerics import placement
from jaxconv.numerics.arithmetic import Arrays, BatchDims
from jaxconv.ops import primitive
from jaxconv.ops.rules import checkpoint, transposition
from jaxconv.xla import storage

type Levels = tuple[tuple[int | None, ...], ...]  # The operands' axes for each vmap, inner first.


@dataclasses.dataclass(frozen=True)
class Items:
    """What one item's JVP knows of the `vmap`s around it.

    Attributes:
      flags: For each level, True as a value that only that `vmap` maps.
    """

    names: Sequence[str] = ()
    levels: Levels = ()
    flags: Arrays = ()

    def sharing(self, *names: str) -> list[int]:
        """Returns the levels that map none of these operands."""
        positions = [i for i, name in enumerate(self.names) if name in names]
        return [n for n, dims in enumerate(self.levels) if all(dims[i] is None for i in positions)]

    def repeated(self, array: jax.Array, *names: str) -> jax.Array:
        """Returns the array, mapped by each `vmap` that maps none of these operands."""
        for level in self.sharing(*names):
            either: Callable[..., Any] = functools.partial(jnp.where, self.flags[level])
            array = storage.rearranged_tangent(either, array, array)
        return array


NO_VMAP = Items()


@dataclasses.dataclass(frozen=True)
class Rules:
    """A function of arrays, with its rules. Each also takes the call's parameters by keyword.

    Attributes:
      run: Returns a list of results.
      jvp: Takes the primals, their tangents and `items`. By default it is JAX's JVP of `run`.
      batch: Takes the arrays and their mapped axes, and returns results whose first axis is mapped.
        It is never differentiated. By default it is `vmap` of `run`.
      names: Returns the operands' names, for `Items`.
      check_linear: As for `transposition.by_jvp`.
      primitive: The one that `run` binds, if that is all that it does.
    """

    run: Callable[..., Arrays]
    jvp: Callable[..., primitive.WithTangents] | None = None
    batch: Callable[..., Arrays] | None = None
    names: Callable[..., Sequence[str]] = lambda **_: ()
    check_linear: Callable[..., None] = lambda *_, **__: None
    primitive: Primitive | None = None


@dataclasses.dataclass(frozen=True)
class Call:
    """The parameter of `mapped_p`."""

    rules: Rules = dataclasses.field(repr=False)
    parameters: tuple[tuple[str, Any], ...]
    levels: Levels

    @property
    def params(self) -> dict[str, Any]:
        return dict(self.parameters)

    def run(self, *arrays: jax.Array) -> Arrays:
        rules, levels = self.rules, self.levels
        if rules.batch is None or not levels:
            return under_vmaps(functools.partial(rules.run, **self.params), levels)(*arrays)
        batch = functools.partial(rules.batch, dims=levels[0], **self.params)
        return under_vmaps(lambda *inner: batch(inner), levels[1:])(*arrays)


def under_vmaps[F: Callable[..., Any]](function: F, levels: Sequence[Sequence[Any]]) -> F:
    for axes in levels:
        function = jax.vmap(function, tuple(axes))
    return function


def bind(rules: Rules, arrays: Arrays, dims: BatchDims | None = None, **params: Any) -> Arrays:
    """Returns the results of `rules.run`. With `dims` it is mapped, along their first axes."""
    levels = () if dims is None else (tuple(dims),)
    return mapped_p.bind(*arrays, call=Call(rules, tuple(params.items()), levels))


def straight_through(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Returns a jitted function that only moves or rounds its arrays, with a transpose rule.

    The function's keywords are static. JAX cannot transpose its operations on bits, so this
    transposes its JVP.
    """
    rules = Rules(lambda *arrays, **params: [function(*arrays, **params)])

    @functools.partial(jax.jit, static_argnums=1)
    def jitted(arrays: Arrays, params: tuple[tuple[str, Any], ...]) -> jax.Array:
        return bind(rules, arrays, **dict(params))[0]

    return lambda *arrays, **params: jitted(arrays, tuple(params.items()))


def transposable(
    function: Callable[..., Any], check_linear: Callable[..., None] = lambda *_, **__: None
) -> Callable[..., Any]:
    """Returns a jitted function of pytrees, whose transpose is that of its JVP.

    The keywords are static. `check_linear` takes the function's arguments with a flag in place of
    each array, and raises unless the function is linear in those that are flagged.
    """

    @functools.partial(jax.jit, static_argnums=1)
    def inner(trees: Any, params: tuple[tuple[str, Any], ...]) -> Any:
        return function(*trees, **dict(params))

    def run(*leaves: jax.Array, tree: Any, static: Any, dtypes: Sequence[Any]) -> Arrays:
        # A transpose knows an integer that depends on its input only as a float0.
        typed = [
            jnp.zeros(each.shape, dtype) if each.dtype == jax.float0 else each
            for each, dtype in zip(leaves, dtypes, strict=True)
        ]
        return jax.tree.leaves(inner(tree.unflatten(typed), static))

    def jvp(primals: Arrays, tangents: Arrays, items: Items, **params: Any) -> Any:
        return primitive.jvp_of(functools.partial(run, **params), primals, tangents)

    def check(positions: Collection[int], tree: Any, static: Any, **_: object) -> None:
        flags = [position in positions for position in range(tree.num_leaves)]
        check_linear(*tree.unflatten(flags), **dict(static))

    rules = Rules(run, jvp, check_linear=check)

    @functools.partial(jax.jit, static_argnums=1)
    def outer(trees: Any, params: tuple[tuple[str, Any], ...]) -> Any:
        leaves, tree = jax.tree.flatten(trees)
        dtypes = tuple(each.dtype for each in leaves)
        results = bind(rules, leaves, tree=tree, static=params, dtypes=dtypes)
        return inner.trace(trees, params).out_tree.unflatten(results)

    return lambda *trees, **params: outer(trees, tuple(params.items()))


def _abstract_eval(*types: ShapedArray, call: Call) -> primitive.Typed:
    traced = jax.make_jaxpr(primitive.with_standard_promotion(call.run))(*types)
    return traced.out_avals, frozenset(traced.effects)


def _flags(arrays: Arrays, levels: Levels) -> list[jax.Array]:
    """Returns True for each item of each level, sharded as that level's mapped axis is."""
    types, flags = list(map(jax.typeof, arrays)), []
    axes = [list(zip(each.shape, placement.entries(each), strict=True)) for each in types]
    for dims in reversed(levels):
        (size, entry), *_ = [
            own.pop(dim) for own, dim in zip(axes, dims, strict=True) if dim is not None
        ]
        flags.append(placement.resharded(jnp.ones(size, bool), [entry], placement.mesh_of(*types)))
    return flags[::-1]


def _jvp(primals: Arrays, tangents: Arrays, *, call: Call) -> primitive.WithTangents:
    rules, params, count = call.rules, call.params, len(call.levels)
    nonzero = {i: each for i, each in enumerate(tangents) if not isinstance(each, ad.Zero)}

    def of_item(primals: Arrays, nonzero: dict[int, jax.Array], flags: Arrays) -> Any:
        given = [nonzero.get(i, ad.Zero(jax.typeof(each))) for i, each in enumerate(primals)]
        if rules.jvp is None:
            run = functools.partial(rules.run, **params)
            return bind(rules, primals, **params), primitive.jvp_of(run, primals, given)[1]
        items = Items(rules.names(**params), call.levels, flags)
        return tuple(map(jax.tree.leaves, rules.jvp(primals, given, items=items, **params)))

    axes = [
        (
            list(dims),
            {i: dims[i] for i in nonzero},
            [0 if n == level else None for n in range(count)],
        )
        for level, dims in enumerate(call.levels)
    ]
    return under_vmaps(of_item, axes)(list(primals), nonzero, _flags(primals, call.levels))


def _batch(arrays: Arrays, dims: BatchDims, *, call: Call) -> primitive.Batched:
    outer = dataclasses.replace(call, levels=(*call.levels, tuple(dims)))
    results = mapped_p.bind(*arrays, call=outer)
    return results, [0] * len(results)


def _check_linear(positions: Collection[int], *, call: Call) -> None:
    call.rules.check_linear(positions, **call.params)


mapped_p = Primitive("jaxconv_mapped")
mapped_p.multiple_results = True
mapped_p.def_effectful_abstract_eval(_abstract_eval)
primitive.compile_when_eager(mapped_p)
mlir.register_lowering(
    mapped_p,
    mlir.lower_fun(primitive.with_standard_promotion(lambda *arrays, call: call.run(*arrays))),
)
ad.primitive_jvps[mapped_p] = primitive.with_standard_promotion(_jvp)
batching.primitive_batchers[mapped_p] = _batch
transposition.register(mapped_p, _check_linear)
checkpoint.register(mapped_p, lambda call: call.params.get("spec"))
jax_internals.check_for_nan(mapped_p)
