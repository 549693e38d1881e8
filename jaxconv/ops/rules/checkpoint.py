"""Shows a `jax.checkpoint` policy each of jaxconv's products as the `lax` operation it replaces.

JAX's policies, such as `dots_saveable`, know only `lax`'s primitives.
"""

from collections.abc import Callable, Sequence
from typing import Any

from jax import lax
from jax.ad_checkpoint import Saveable
from jax.extend.core import JaxprEqn, Primitive, Var
from jax.interpreters import partial_eval

from jaxconv.spec.contract import ContractSpec
from jaxconv.spec.conv import ConvSpec


def _as_lax(spec: ConvSpec | ContractSpec) -> tuple[Primitive, dict[str, Any]]:
    """Returns `lax`'s primitive and parameters for the same sums."""
    params: dict[str, Any] = {"precision": None, "out_sharding": None}
    params["preferred_element_type"] = spec.numerics.out_dtype
    if isinstance(spec, ContractSpec):
        x, w, y = spec.sum.x, spec.sum.w, spec.sum.y
        common = [label for label in x if label in w]
        kinds = ([a for a in common if (a in y) == is_batch] for is_batch in (False, True))
        numbers = tuple((tuple(map(x.index, each)), tuple(map(w.index, each))) for each in kinds)
        return lax.dot_general_p, params | {"dimension_numbers": numbers}
    axes, ndim = spec.geometry.axes, spec.geometry.rank + 2
    batch, *spatial, channels = spec.layout.data_axes(ndim)
    *taps, inputs, outputs = spec.weight_layout.weight_axes(ndim)
    data, strides = (batch, channels, *spatial), tuple(axis.stride for axis in axes)
    ones = (1,) * len(axes)
    return lax.conv_general_dilated_p, params | {
        "window_strides": ones if spec.is_transposed else strides,
        "padding": tuple((axis.low, axis.high) for axis in axes),
        "lhs_dilation": strides if spec.is_transposed else ones,
        "rhs_dilation": tuple(axis.dilation for axis in axes),
        "dimension_numbers": lax.ConvDimensionNumbers(data, (outputs, inputs, *taps), data),
        "feature_group_count": spec.geometry.groups,
        "batch_group_count": 1,
    }


def register(primitive: Primitive, spec_of: Callable[..., object]) -> None:
    """Saves the primitive's results if a policy saves either it or `lax`'s operation.

    `spec_of(**params)` returns the spec of an equation.
    """

    def rule(
        policy: Callable[..., object],
        unknown: Sequence[bool],
        recomputed: Sequence[bool],
        equation: JaxprEqn,
    ) -> tuple[JaxprEqn | None, JaxprEqn | None, list[bool], list[bool], list[Var]]:
        pairs = zip(equation.invars, recomputed, strict=True)
        residuals = [each for each, is_there in pairs if isinstance(each, Var) and not is_there]
        no, yes = ([flag] * len(equation.outvars) for flag in (False, True))
        if any(unknown):
            return None, equation, yes, yes, residuals
        shown, types = [(primitive, equation.params)], [each.aval for each in equation.invars]
        if isinstance(spec := spec_of(**equation.params), ConvSpec | ContractSpec):
            shown.append(_as_lax(spec))
        answers = (policy(each, *types, **params) for each, params in shown)
        if equation.effects or any(answer is True or answer is Saveable for answer in answers):
            return equation, None, no, no, []
        return equation, equation, no, yes, residuals

    partial_eval.partial_eval_jaxpr_custom_rules[primitive] = rule
