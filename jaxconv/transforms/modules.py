"""Lets a traced function update Flax NNX modules, such as a batch norm's statistics."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import jax


def call_on_copies(f: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Returns f's result and the state that it changed, having called it on copies of modules.

    Flax lets a traced function change only the modules that were made under its trace.
    """
    if not (modules := _modules(f, args, kwargs)):
        return f(*args, **kwargs), None
    nnx = sys.modules["flax.nnx"]
    copies = nnx.clone(modules)
    before = {path: jax.tree.leaves(each) for path, each in nnx.to_flat_state(nnx.state(copies))}
    by_identity = {id(module): copy for module, copy in zip(modules, copies, strict=True)}
    if inspect.ismethod(f):
        args, f = (f.__self__, *args), f.__func__
    f, args, kwargs = jax.tree.map(
        lambda each: by_identity.get(id(each), each), (f, args, kwargs), is_leaf=is_module
    )
    result, state = f(*args, **kwargs), nnx.to_flat_state(nnx.state(copies))
    changed = [
        (path, each) for path, each in state if not _same(before.get(path), jax.tree.leaves(each))
    ]
    return result, nnx.from_flat_state(changed) if changed else None


def update(f: Callable[..., Any], args: Any, kwargs: Any, changes: Any) -> None:
    """Gives the caller's modules the state that `call_on_copies` returned."""
    if changes is not None:
        modules = _modules(f, args, kwargs)
        for position, state in changes.items():
            sys.modules["flax.nnx"].update(modules[position], state)


def _same(before: list[Any] | None, after: list[Any]) -> bool:
    return before is not None and list(map(id, before)) == list(map(id, after))


def is_module(value: object) -> bool:
    nnx = sys.modules.get("flax.nnx")  # If nothing has imported it, there are none.
    return nnx is not None and isinstance(value, nnx.Pytree | nnx.Variable)


def _modules(f: Callable[..., Any], args: Any, kwargs: Any) -> list[Any]:
    leaves = jax.tree.leaves((getattr(f, "__self__", f), args, kwargs), is_leaf=is_module)
    return list(filter(is_module, leaves))
