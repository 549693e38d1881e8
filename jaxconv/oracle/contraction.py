"""The oracle's contraction: a loop over the summed indices, for all the wanted outputs at once."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from jaxconv.ops.contract import read, without_broadcasts
from jaxconv.ops.quantized.arguments import Output, is_quantized
from jaxconv.ops.quantized.array import Quantized
from jaxconv.oracle.activations import activate
from jaxconv.oracle.quantization import arrays as quantized
from jaxconv.oracle.quantization.scaling import Scaling
from jaxconv.oracle.rounding import Key, as_numpy, finish, round_to, store, widen
from jaxconv.oracle.sums import empty_sums, multiply
from jaxconv.oracle.tensor_cores import order
from jaxconv.oracle.terms import Block, Elementwise, Terms
from jaxconv.spec.activation import Activation
from jaxconv.spec.contract import ContractSpec, check_needed, check_scalar
from jaxconv.spec.numerics import Numerics, plain_mode, uses_tensor_cores, without_recipes
from jaxconv.spec.summation import Window

type Indices = Mapping[str, np.ndarray | int]
_BLOCK_ELEMENTS = 2**22
_MOST_UNWANTED = 64  # A matmul of this many outputs costs about as much as one output alone.


@dataclasses.dataclass(frozen=True)
class Contraction:
    """One call of `contract`. `arrays` holds those of "a", "b" and "c" that are given.

    If `chosen` holds flat indices of the output, results have its shape and only those elements.
    A checked GEMM may also add `bias`, which broadcasts to the output, and apply an activation.
    """

    spec: ContractSpec
    arrays: dict[str, np.ndarray]
    alpha: np.ndarray
    beta: np.ndarray
    key: Key
    chosen: np.ndarray | None = None
    bias: np.ndarray | None = None
    activation: Activation | None = None
    scaling: Scaling | None = None  # If it is quantised. a and b are then the real values.

    @classmethod
    def build(
        cls,
        subscripts: str,
        a: ArrayLike | Quantized | None,
        b: ArrayLike | Quantized | None,
        c: ArrayLike | None = None,
        *,
        alpha: ArrayLike = 1,
        beta: ArrayLike = 0,
        key: Key = None,
        requantize: object = None,
        **options: Any,
    ) -> Self:
        given, spec = read(subscripts, {"a": a, "b": b, "c": c}, as_numpy, requantize, **options)
        for name, scalar in (("alpha", alpha), ("beta", beta)):
            check_scalar(name, scalar, spec.epilogue_dtype)
            check_needed(name, scalar, given)
        alpha, beta = (round_to(each, spec.epilogue_dtype) for each in (alpha, beta))
        arrays = {name: each for name, each in given.items() if each is not None}
        output, scaling = Output.parse(requantize, spec, as_numpy), None
        if spec.numerics.accumulator == "int32" and isinstance(given["a"], Quantized):
            arrays |= {name: quantized.centred(arrays[name]).astype(np.int64) for name in "ab"}
        elif arrays.keys() >= {"a", "b"} and is_quantized([*given.values()], spec.numerics, output):
            x, w = (without_broadcasts(arrays[a], name, spec) for a, name in ("ax", "bw"))
            scaling = Scaling.of(x, w, None, spec, output)
            for name, factor in zip("ab", scaling.factors, strict=True):
                arrays[name] = factor.real.reshape(arrays[name].shape)
        spec = spec.replace(numerics=without_recipes(spec.numerics))
        return cls(spec, arrays, alpha, beta, key, scaling=scaling)

    def with_operands(self, a: np.ndarray, b: np.ndarray, spec: ContractSpec) -> Self:
        """Returns an unquantised copy with other operands."""
        arrays = {
            name: each.reshape(self.arrays[name].shape) for name, each in (("a", a), ("b", b))
        }
        return dataclasses.replace(self, arrays=self.arrays | arrays, spec=spec, scaling=None)

    @property
    def flat_index(self) -> np.ndarray:
        return self._outputs

    @functools.cached_property
    def _outputs(self) -> np.ndarray:
        """Returns the flat index of each wanted output."""
        size = math.prod(self.spec.whole_shape)
        step = min(self.spec.every or 1, size + 1)
        if self.chosen is not None:
            return self.chosen * step
        return np.arange(0, size, step).reshape(self.spec.out_shape)

    @property
    def out_shape(self) -> tuple[int, ...]:
        return self._outputs.shape

    def _axes(self, name: str) -> tuple[str, ...]:
        return self.spec.sum.x if name == "a" else self.spec.sum.w

    def _operand(self, name: str, of: Elementwise) -> np.ndarray:
        """Returns an operand rounded and flattened, with a zero at the end for the padding."""
        values, position = self.arrays[name].ravel(), "ab".index(name)
        if self.spec.packed_int8:
            lanes = (values[:, None] >> np.array([0, 8, 16, 24], values.dtype)).astype(np.int8)
            return np.pad(widen(lanes), [(0, 1), (0, 0)])
        values = round_to(values, self.spec.numerics.operands[position])
        return np.pad(of(values.conj() if self.spec.conjugate[position] else values), (0, 1))

    def _coordinate(self, label: str, indices: Indices) -> np.ndarray | int:
        rule = self.spec.sum.rule(label)
        if rule is None:
            return indices[label]
        inputs = [self._coordinate(each, indices) for each in rule.inputs]
        if isinstance(rule, Window):
            return inputs[0] * rule.axis.stride + inputs[1] * rule.axis.dilation - rule.axis.low
        return rule.size - 1 - inputs[0]

    def _flat(self, axes: Sequence[str], indices: Indices) -> np.ndarray:
        """Returns the flat index of an array's element, or -1 in the padding."""
        flat, inside = np.zeros((), int), np.ones((), bool)
        for label in axes:
            coordinate, size = self._coordinate(label, indices), self.spec.sum.sizes[label]
            flat, inside = (
                flat * size + coordinate,
                inside & (coordinate >= 0) & (coordinate < size),
            )
        return np.where(inside, flat, -1)

    def _loop(self, together: Indices) -> Iterator[Indices]:
        """Yields `together` with each combination of values of the other labels."""
        sizes = {label: size for label, size in self.spec.sum.loops if label not in together}
        for values in itertools.product(*map(range, sizes.values())):
            yield dict(zip(sizes, values, strict=True)) | dict(together)

    @functools.cached_property
    def rounded_sums(self) -> np.ndarray:
        """The sums as `accumulate` and `round_sum` define them."""
        numerics, outputs = self.spec.numerics, self._outputs
        if self.alpha == 0 or outputs.size == 0:
            return widen(np.zeros(self.out_shape, numerics.accumulator))
        if self.scaling:
            return self.scaling.scaled(self.scaling.unscaled_sums(self.with_operands), outputs)
        if uses_tensor_cores(numerics):
            return round_to(order.sums_of_terms(self.terms(), numerics), numerics.round_sum)
        sums = empty_sums(self.out_shape, numerics)
        if plain_mode(numerics) == "fast":
            sums.add(sums.index, self.terms().total(), np.ones((), int))
            return sums.result()
        coordinates = np.unravel_index(outputs, self.spec.whole_shape or (1,))
        a, b = self._operand("a", np.positive), self._operand("b", np.positive)
        for indices in self._loop(dict(zip(self.spec.sum.y, coordinates, strict=False))):
            sums.add(
                sums.index,
                a[self._flat(self._axes("a"), indices)],
                b[self._flat(self._axes("b"), indices)],
            )
        return sums.result()

    def _as_matrices(self) -> tuple[tuple[int, int, int], np.ndarray, Indices]:
        """Returns the shape and places of `Terms`, and each output label's value in that shape.

        Only a depends on a row, only b on a column, and both on a group.
        """
        loops, outputs = self.spec.sum, self._outputs.ravel()
        where = np.unravel_index(outputs, self.spec.whole_shape or (1,))
        coordinates = dict(zip(loops.y, where, strict=False))
        of_a, of_b = ({*loops.looped(self._axes(name))} & {*loops.y} for name in "ab")
        sizes, numbers, indices = [], [], dict[str, np.ndarray]()
        for axis, labels in enumerate((of_a - of_b, of_a & of_b, of_b - of_a)):
            flat = np.broadcast_to(self._flat(sorted(labels), coordinates), outputs.shape)
            _, first, number = np.unique(flat, return_index=True, return_inverse=True)
            shape = [-1 if each == axis else 1 for each in range(3)]
            indices |= {label: coordinates[label][first].reshape(shape) for label in labels}
            sizes.append(len(first))
            numbers.append(number)
        if math.prod(sizes) > _MOST_UNWANTED * outputs.size:  # Each output is then its own group.
            alone = {label: each[None, :, None] for label, each in coordinates.items()}
            return (1, outputs.size, 1), np.arange(outputs.size), alone
        return (sizes[0], sizes[1], sizes[2]), np.ravel_multi_index(numbers, sizes), indices

    def terms(self) -> Terms:
        loops, (shape, places, outputs) = self.spec.sum, self._as_matrices()
        count, (rows, groups, columns) = 0 if self.alpha == 0 else loops.terms, shape
        operands = {name: self._operand(name, np.positive) for name in "ab" if count}

        def factors(name: str, terms: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
            where = np.unravel_index(terms, loops.shape(loops.summed) or (1,))
            indices = {label: np.expand_dims(each, -1) for label, each in outputs.items()}
            indices |= zip(loops.summed, where, strict=False)
            flat = np.broadcast_to(self._flat(self._axes(name), indices), (*shape, len(terms)))
            return operands[name][flat].reshape(*shape, -1)  # A packed word is four terms.

        def blocks() -> Iterator[Block]:
            step = max(_BLOCK_ELEMENTS // (groups * (rows + columns)), 1)
            for first in range(0, count, step):
                terms = np.arange(first, min(first + step, count))
                left = factors("a", terms, (rows, groups, 1))[:, :, 0]
                right = factors("b", terms, (1, groups, columns))[0].swapaxes(1, 2)
                yield Block(np.s_[:], left, right)

        dtype = widen(np.zeros((), self.spec.numerics.accumulator)).dtype
        formats = self.spec.operand_formats
        return Terms(blocks, shape, places.reshape(self.out_shape), dtype, formats, count)

    def addends(self) -> list[np.ndarray]:
        """Returns the wanted elements of beta * c unless beta is zero, and then of any bias."""
        found = []
        if self.beta != 0:
            found.append(self._scaled(widen(self.arrays["c"].ravel()[self._outputs]), self.beta))
        if self.bias is not None:
            where = np.unravel_index(self._outputs, self.spec.whole_shape)
            found.append(widen(np.broadcast_to(self.bias, self.spec.whole_shape)[where]))
        return found

    def _scaled(self, values: np.ndarray, scalar: np.ndarray) -> np.ndarray:
        if scalar == 0:
            return np.zeros_like(values)
        return values if scalar == 1 else multiply(values, scalar, self.spec.epilogue_dtype)

    @np.errstate(all="ignore")
    def with_addends(self, sums: np.ndarray) -> np.ndarray:
        """Returns alpha * sums + beta * c + bias."""
        value = self._scaled(sums, self.alpha)
        for addend in self.addends():
            value = round_to(value + addend, self.spec.epilogue_dtype)
        return value

    def result(self, sums: np.ndarray | None = None) -> np.ndarray:
        """Returns the stored result, from these rounded sums or else from its own."""
        wide, scaling, index = self.spec.epilogue_dtype, self.scaling, self._outputs
        is_plain = sums is None and self.alpha == 1 and not (self.activation or self.addends())
        if scaling and scaling.may_fold and is_plain:
            steps = scaling.scaled(scaling.unscaled_sums(self.with_operands), index, is_folded=True)
            return scaling.requantized(steps, index, self.key)
        value = self.with_addends(self.rounded_sums if sums is None else sums)
        if self.activation is not None:
            value = round_to(activate(value, self.activation, wide), wide)
        if scaling:
            return scaling.finish(value, index, self.key)
        return finish(value, self.spec.numerics, self.key, index)

    def gradients(self, cotangent: np.ndarray) -> dict[str, np.ndarray]:
        if self.scaling:
            passes = self.backward_passes(cotangent).items()
            found = {name: call.gradients(own)[name] for name, (call, own) in passes}
            return {name: store(value, self.dtype_of(name)) for name, value in found.items()}
        unrounded = self.adjoint(cotangent, self.spec.numerics.for_tangents())
        return {name: store(value, self.dtype_of(name)) for name, value in unrounded.items()}

    def backward_passes(self, cotangent: np.ndarray) -> dict[str, tuple[Self, np.ndarray]]:
        """Returns, if it is quantised, the plain call and the cotangent that give each gradient."""
        passes: dict[str, tuple[Self, np.ndarray]] = {}
        if self.scaling is None:
            return passes
        whole = np.zeros(self.spec.whole_shape)
        whole.flat[self._outputs] = cotangent
        for name, own in ("ax", "bw"):
            a, b, dy, spec = self.scaling.backward(own, whole)
            assert isinstance(spec, ContractSpec)
            passes[name] = self.with_operands(a, b, spec), widen(dy).ravel()[self._outputs]
        added = [*self.arrays.keys() & {"c"}, *["bias"] * (self.bias is not None)]
        return passes | dict.fromkeys(added, (passes["a"][0], cotangent))

    def dtype_of(self, name: str) -> str:
        if self.scaling and name in ("a", "b"):
            return self.spec.x_dtype if name == "a" else self.spec.w_dtype
        return np.asarray(self.bias if name == "bias" else self.arrays[name]).dtype.name

    def by_bias_element(self, whole: np.ndarray) -> np.ndarray:
        """Returns an array like the output, with a row for each element of the bias."""
        assert self.bias is not None
        axis = int(np.argmax(self.bias.shape))
        return np.moveaxis(whole.reshape(self.spec.whole_shape), axis, 0).reshape(
            self.bias.size, -1
        )

    def gradient_terms(self, name: str, cotangent: np.ndarray, elements: np.ndarray) -> Terms:
        """Returns the terms of an operand's gradient. There must be no windows or mirrors."""
        spec, side = self.spec, "ab".index(name)
        arrays = self.arrays | {name: cotangent}
        operands = [None if i == side else each for i, each in enumerate(spec.numerics.operands)]
        types = {("x_dtype", "w_dtype")[side]: spec.numerics.out_dtype}
        spec = spec.replace(sum=spec.sum.producing("xw"[side]), **types)
        spec, one = spec.with_numerics(operands=operands), np.ones(())
        return Contraction(spec, arrays, one, 0 * one, None, elements).terms()

    def adjoint(
        self, cotangent: np.ndarray, numerics: Numerics, of: Elementwise = np.positive
    ) -> dict[str, np.ndarray]:
        """Returns the gradients before they are stored, with `of` applied to every factor."""
        whole = np.zeros(math.prod(self.spec.whole_shape), cotangent.dtype)
        whole[self._outputs] = cotangent
        gradients = {name: widen(np.zeros_like(array)) for name, array in self.arrays.items()}
        if "c" in gradients:
            gradients["c"] = of(self._scaled(whole, self.beta)).reshape(self.spec.whole_shape)
        if self.bias is not None:
            gradients["bias"] = self.by_bias_element(of(whole)).sum(axis=1)
        for name in ("a", "b") if self.alpha != 0 else ():
            scaled = round_to(self._scaled(whole, self.alpha), self.spec.numerics.cotangents)
            gradients[name] = self._operand_gradient(name, of(scaled), numerics, of)
        return gradients

    def _operand_gradient(
        self, name: str, cotangent: np.ndarray, numerics: Numerics, of: Elementwise
    ) -> np.ndarray:
        loops, other = self.spec.sum, "b" if name == "a" else "a"
        size, factor = self.arrays[name].size + 1, self._operand(other, of)
        # With a window's tap fixed, the operand's labels reach each of its elements at most once.
        own = [loops.looped([label])[0] for label in self._axes(name)]
        terms = (
            (
                self._flat(self._axes(name), indices),
                cotangent[self._flat(loops.y, indices)],
                factor[self._flat(self._axes(other), indices)],
            )
            for indices in self._loop(dict(zip(own, np.indices(loops.shape(own)), strict=True)))
        )
        if uses_tensor_cores(numerics):
            sums = _on_tensor_cores(list(terms), size, numerics, "ab".index(other))
        else:
            empty = empty_sums((size,), numerics)
            for targets, left, right in terms:
                empty.add(empty.index[targets], left, right)
            sums = empty.result()
        gradient = sums[:-1].reshape(self.arrays[name].shape)
        return gradient.conj() if self.spec.conjugate["ab".index(name)] else gradient


def _on_tensor_cores(
    terms: Sequence[tuple[np.ndarray, ...]], size: int, numerics: Numerics, other: int
) -> np.ndarray:
    """Returns a gradient's sums. Each term has its targets, a cotangent and the other operand."""
    (left, right), is_term = np.zeros((2, len(terms), size)), np.zeros((len(terms), size), bool)
    for i, (targets, cotangent, factor) in enumerate(terms):
        left[i, targets], right[i, targets], is_term[i, targets] = cotangent, factor, True
    factors = order.Factors.without_taps(round_to(left, numerics.cotangents), right, is_term)
    formats = numerics.cotangents, numerics.operands[other]
    return order.sums_of(factors, dataclasses.replace(numerics, operands=formats))
