"""`Scaling`: the stated steps from quantised operands to a result.

The oracle of a quantised call holds the real values of its operands, unrounded. So its terms,
bounds and diagnosis are those of any other call, and only its exact result needs these steps.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np

from jaxconv.ops.quantized.arguments import Output, multiplied_as
from jaxconv.ops.quantized.array import Quantized
from jaxconv.oracle.quantization import arrays
from jaxconv.oracle.rounding import Key, finish, noise_at, round_to, store, widen
from jaxconv.spec import formats
from jaxconv.spec.numerics import Numerics, RoundingName, mode_of, without_recipes
from jaxconv.spec.quantization.axes import Axes, Spec, axes_of
from jaxconv.spec.quantization.recipes import recipe_of
from jaxconv.spec.quantization.scales import with_rank


@dataclasses.dataclass(frozen=True)
class _Factor:
    """One operand, in the caller's layout.

    Attributes:
      summed: What the sum multiplies, in `format`.
      outer: The scales that are applied after it, with the split `axes`.
    """

    real: np.ndarray
    summed: np.ndarray
    format: str
    axes: Axes
    outer: tuple[np.ndarray, ...] = ()

    @classmethod
    def of(cls, operand: Any, name: str, spec: Spec) -> Self:
        own, shape = axes_of(spec, name), operand.shape
        wide = formats.widened(spec.numerics.accumulator)
        if isinstance(operand, Quantized):
            q, counts = operand, with_rank(np.shape(operand.scale), len(shape))
            is_outside = q.block_size is None and own.is_constant_in_sums(counts)
            counts = own.split_shape(counts) if is_outside else counts
        elif recipe := recipe_of(spec.numerics.operands["xw".index(name)]):
            q = arrays.quantize_for_sums(operand, recipe, own)
            is_outside, counts = recipe.block_size is None, q.scale.shape
        else:
            return cls(operand, operand, formats.read_as(operand.dtype.name), own)
        summed, format, outer = arrays.centred(q), formats.read_as(q.values.dtype.name), []
        if q.tensor_scale is not None:
            outer.append(np.reshape(q.tensor_scale, [1] * len(own.labels)))
        if q.scale is not None and is_outside:
            outer.append(np.reshape(q.scale, counts))
        elif q.scale is not None:
            with np.errstate(all="ignore"):
                summed = summed * round_to(arrays.spread(q.scale, q.shape, q.block_size), "float32")
            summed, format = (
                round_to(summed, None if mode_of(spec.numerics).rounds_once else wide),
                wide,
            )
        real = arrays.dequantize(q, None).reshape(shape)
        return cls(
            real, summed.reshape(shape), format, own, tuple(round_to(a, wide) for a in outer)
        )


@dataclasses.dataclass(frozen=True)
class Scaling:
    """What a quantised call has beyond its real values. `spec` still has its recipes."""

    spec: Spec
    operands: Mapping[str, Any]
    factors: tuple[_Factor, _Factor]
    integer_bias: np.ndarray | None = None
    output: Output | None = None

    @classmethod
    def of(cls, x: Any, w: Any, bias: np.ndarray | None, spec: Spec, output: Output | None) -> Self:
        found = cls(spec, {"x": x, "w": w}, (_Factor.of(x, "x", spec), _Factor.of(w, "w", spec)))
        if bias is not None and formats.is_integer(bias.dtype.name):
            if not found.sums_integers:
                raise TypeError(
                    f"bias has dtype {bias.dtype}, but the sums are floats; pass floats."
                )
            found = dataclasses.replace(found, integer_bias=widen(bias))
        return dataclasses.replace(found, output=output)

    @property
    def sums_integers(self) -> bool:
        return all(formats.is_integer(each.format) for each in self.factors)

    def _spec_for(self, x_dtype: str, w_dtype: str, numerics: Numerics) -> Spec:
        resolved = numerics.resolved(x_dtype, w_dtype)
        return self.spec.replace(numerics=resolved, x_dtype=x_dtype, w_dtype=w_dtype)

    def scale_at(self, index: np.ndarray) -> np.ndarray | None:
        """Returns what the sums with these flat indices are multiplied by, if anything."""
        y, wide = axes_of(self.spec, "y"), formats.widened(self.spec.numerics.accumulator)
        shape = y.split_shape(self.spec.out_shape)
        where = dict(zip(y.labels, np.unravel_index(index, shape or (1,)), strict=False))

        def product(scales: list[np.ndarray]) -> np.ndarray:
            return round_to(scales[0] * scales[1], wide) if scales[1:] else scales[0]

        def own(scale: np.ndarray, axes: Axes) -> np.ndarray:
            sizes = zip(axes.labels, scale.shape, strict=True)
            cells = tuple(where[label] if size != 1 else 0 for label, size in sizes)
            return np.broadcast_to(scale[cells], index.shape)

        scales = [product([own(s, a.axes) for s in a.outer]) for a in self.factors if a.outer]
        return product(scales) if scales else None

    def real_bias(self, index: np.ndarray) -> np.ndarray | None:
        if self.integer_bias is None:
            return None
        scale = self.scale_at(index)
        return self.integer_bias * (1.0 if scale is None else scale)

    def unscaled_sums(self, call_for: Callable[..., Any]) -> np.ndarray:
        """Returns the sums with any integer bias. `call_for(x, w, spec)` gives their oracle."""
        x, w = (each.summed for each in self.factors)
        numerics = without_recipes(self.spec.numerics).unrounded(self.spec.epilogue_dtype)
        if any(each.outer for each in self.factors):
            numerics = dataclasses.replace(numerics, round_sum=None)
        x_dtype, w_dtype = multiplied_as([each.format for each in self.factors])
        if not self.sums_integers:
            return call_for(x, w, self._spec_for(x_dtype, w_dtype, numerics)).rounded_sums
        spec = self._spec_for(x_dtype, w_dtype, Numerics())
        total = call_for(x.astype(np.int64), w.astype(np.int64), spec).rounded_sums
        total = total if self.integer_bias is None else round_to(total + self.integer_bias, "int32")
        return round_to(total.astype(float), self.spec.epilogue_dtype)

    @np.errstate(all="ignore")
    def scaled(self, total: np.ndarray, index: np.ndarray, is_folded: bool = False) -> np.ndarray:
        """Returns the sums as real values, or if folded in units of the result's scale."""
        wide, scale = self.spec.epilogue_dtype, self.scale_at(index)
        if is_folded:
            scale = round_to(
                (1 if scale is None else scale) / self._of_output("scale", index), wide
            )
        return round_to(
            round_to(total * (1 if scale is None else scale), wide), self.spec.numerics.round_sum
        )

    @property
    def may_fold(self) -> bool:
        """Whether one multiplication scales and requantises, if nothing comes between them."""
        output = self.output
        if output is None or output.given is None or self.spec.numerics.round_sum:
            return False
        return self.sums_integers and output.recipe.is_integer and output.given.block_size is None

    def _of_output(self, leaf: str, index: np.ndarray) -> np.ndarray:
        assert self.output is not None and self.output.given is not None
        q, shape = self.output.given, self.spec.out_shape
        if (part := getattr(q, leaf)) is None:
            return np.full(index.shape, float(leaf != "zero_point"))
        return round_to(arrays.at(part, shape, q.block_size, index), self.spec.epilogue_dtype)

    @np.errstate(all="ignore")
    def steps(self, values: np.ndarray, index: np.ndarray) -> np.ndarray:
        """Returns real results in units of their scale, unrounded."""
        scale = self._of_output("scale", index) * self._of_output("tensor_scale", index)
        return values / round_to(scale, self.spec.epilogue_dtype)

    def finish(self, values: np.ndarray, index: np.ndarray, key: Key) -> np.ndarray:
        """Returns the stored results. Scales that are found need all of them, so that is left."""
        if self.output is None:
            return finish(values, self.spec.numerics, key, index)
        if self.output.given is None:
            return store(values, self.spec.epilogue_dtype)
        return self.requantized(self.steps(values, index), index, key)

    def requantized(
        self, steps: np.ndarray, index: np.ndarray, key: Key, rounding: RoundingName | None = None
    ) -> np.ndarray:
        assert self.output is not None
        rounding = rounding or self.spec.numerics.rounding
        zero_point, noise = self._of_output("zero_point", index), noise_at(key, index, rounding)
        steps = round_to(steps, self.spec.epilogue_dtype)
        return arrays.values_of(steps, zero_point, self.output.recipe, rounding, True, noise)

    def backward(
        self, name: str, dy: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, Spec]:
        """Returns x, w and dy as the pass for the gradient of "x" or "w" reads them, and a spec."""
        spec, pair = self.spec, []
        wide = formats.widened(spec.numerics.accumulator)
        for (own, operand), field in zip(
            self.operands.items(), spec.numerics.operands, strict=True
        ):
            if isinstance(operand, Quantized):
                operand = arrays.dequantize(operand, wide).astype(wide)
            elif recipe := recipe_of(field):
                operand = arrays.simulated(operand, recipe, axes_of(spec, own, name))
            pair.append(operand)
        if recipe := recipe_of(spec.numerics.cotangents):
            dy = arrays.simulated(store(dy, spec.epilogue_dtype), recipe, axes_of(spec, "y", name))
        numerics = without_recipes(spec.numerics).unrounded(spec.epilogue_dtype)
        x, w = pair
        return x, w, dy, self._spec_for(x.dtype.name, w.dtype.name, numerics)
