"""The convolution with its epilogue as one primitive, so that implementations can fuse them."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching

from jaxconv.numerics import arithmetic, epilogue
from jaxconv.ops import implementations, primitive, tangents
from jaxconv.ops.implementations import IMPLEMENTATIONS
from jaxconv.ops.round_to import store
from jaxconv.pallas.target import Interpreter, target_for
from jaxconv.spec.conv import ConvSpec, Operands


def _named(arrays: Sequence[Any], spec: ConvSpec) -> dict[str, Any]:
    return dict(zip(spec.operand_names, arrays, strict=True))


def _compute(
    *arrays: jax.Array,
    spec: ConvSpec,
    implementation: str,
    interpreter: Interpreter | None,
    platform: str,
) -> list[jax.Array]:
    chosen, target = IMPLEMENTATIONS[implementation], target_for(platform, interpreter)
    implementations.require_support(implementation, chosen.why_unsupported(spec, target))
    chosen.plan(spec, target)
    if spec.geometry.batch == 0:
        return [jnp.zeros(spec.out_shape, spec.numerics.out_dtype)] * spec.results
    return chosen.run(Operands(**_named(arrays, spec)), spec, target)


conv_p = primitive.define("jaxconv_conv", _compute, multiple_results=True)


@conv_p.def_effectful_abstract_eval
def _abstract_eval(x: Any, *_: Any, spec: ConvSpec, interpreter: Any, **__: Any) -> Any:
    result = primitive.result_type(x, spec.out_shape, spec.numerics.out_dtype)
    return [result] * spec.results, interpreter.effects if interpreter else frozenset()


def _jvp(primals: Any, given: Any, *, spec: ConvSpec, **params: Any) -> tuple[Any, Any]:
    arrays, ops = _named(primals, spec), arithmetic.for_numerics(spec.numerics)
    nonzero = {name: t for name, t in _named(given, spec).items() if not isinstance(t, ad.Zero)}
    dgamma = nonzero.pop("gamma", None)
    strategy = IMPLEMENTATIONS[params["implementation"]].gradients
    dz = tangents.of_steps_one_to_five(arrays, nonzero, spec, strategy) if nonzero else None
    if spec.activation is None and spec.norm is None:
        assert dz is not None
        results = conv_p.bind(*primals, spec=spec, **params)
        return results, [ops.convert_tangent(dz, spec.numerics.out_dtype)]
    # The slope of step 6 needs its input, so here the kernel stops after step 5.
    key, gamma = arrays.pop("key", None), arrays.pop("gamma", None)
    unfused = spec.replace(
        activation=None,
        norm=None,
        returns_prenorm=False,
        numerics=spec.numerics.unrounded(spec.epilogue_dtype),
    )
    (z,) = conv_p.bind(*arrays.values(), spec=unfused, **params)
    finish = functools.partial(_steps_six_to_eight, key=key, spec=spec)
    return primitive.jvp_of(finish, (z, gamma), (dz, dgamma))


def _steps_six_to_eight(z: jax.Array, gamma: Any, key: Any, spec: ConvSpec) -> list[jax.Array]:
    values = epilogue.step_six(z, gamma, (spec.channel_axis,), spec)
    return [store(value, key, spec.numerics) for value in values]


def _batch(arrays: Any, dims: Any, **params: Any) -> tuple[Any, Any]:
    spec = params["spec"]
    if spec.numerics.rounding == "stochastic":  # Each item counts its own elements.
        return primitive.batch_by_loop(conv_p, arrays, dims, params)
    merges = [name in ("x", "residual", "history") for name in spec.operand_names]
    return primitive.batch(conv_p, arrays, dims, merges, params)


ad.primitive_jvps[conv_p] = _jvp
batching.primitive_batchers[conv_p] = _batch
