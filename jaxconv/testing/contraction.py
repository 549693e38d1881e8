"""The oracle's contraction: a loop over the summed indices, for all the wanted outputs at once."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxconv.spec.contract import ContractSpec, build_contract_spec, check_needed, check_scalar
from jaxconv.spec.numerics import Numerics
from jaxconv.spec.summation import Window
from jaxconv.testing.rounding import finish, round_to, store, widen
from jaxconv.testing.sums import Sums, multiply

type Indices = dict[str, Any]


def contract(subscripts: str, a: Any, b: Any, c: Any = None, **options: Any) -> np.ndarray:
    """The result of `jaxconv.contract` with these arguments."""
    return Contraction.build(subscripts, a, b, c, **options).result()


def contract_gradients(
    cotangent: Any, subscripts: str, a: Any, b: Any, c: Any = None, **options: Any
) -> dict[str, np.ndarray]:
    """The cotangents of "a", "b" and, if it is given, "c", as `jax.vjp` defines them."""
    problem = Contraction.build(subscripts, a, b, c, **options)
    if np.shape(cotangent) != problem.spec.out_shape:
        raise ValueError(
            f"cotangent has shape {np.shape(cotangent)}; pass the result's, "
            f"{problem.spec.out_shape}."
        )
    return problem.gradients(widen(cotangent))


@dataclasses.dataclass(frozen=True)
class Contraction:
    """One call. `arrays` holds those of "a", "b" and "c" that are given.

    If there are `picks`, results have their shape, and hold the outputs with those flat indices.
    """

    spec: ContractSpec
    arrays: dict[str, np.ndarray]
    alpha: np.ndarray
    beta: np.ndarray
    key: Any
    picks: np.ndarray | None = None

    @classmethod
    def build(
        cls,
        subscripts: str,
        a: Any,
        b: Any,
        c: Any = None,
        *,
        alpha: Any = 1,
        beta: Any = 0,
        key: Any = None,
        **options: Any,
    ) -> "Contraction":
        given = {
            name: None if each is None else np.asarray(each)
            for name, each in zip("abc", (a, b, c), strict=True)
        }
        spec = build_contract_spec(subscripts, *given.values(), **options)
        for name, scalar in (("alpha", alpha), ("beta", beta)):
            check_scalar(name, scalar, spec.epilogue_dtype)
            check_needed(name, scalar, given)
        alpha, beta = (round_to(each, spec.epilogue_dtype) for each in (alpha, beta))
        arrays = {name: each for name, each in given.items() if each is not None}
        return cls(spec, arrays, alpha, beta, key)

    @functools.cached_property
    def _outputs(self) -> np.ndarray:
        """The flat index of each wanted output."""
        size = math.prod(self.spec.whole_shape)
        step = min(self.spec.every or 1, size + 1)
        if self.picks is not None:
            return self.picks * step
        return np.arange(0, size, step).reshape(self.spec.out_shape)

    @property
    def out_shape(self) -> tuple[int, ...]:
        return self._outputs.shape

    def _axes(self, name: str) -> tuple[str, ...]:
        return self.spec.sum.x if name == "a" else self.spec.sum.w

    def _operand(self, name: str, of: Any) -> np.ndarray:
        """After step 1, flattened, and with a zero at the end for the padding."""
        values, position = self.arrays[name].ravel(), "ab".index(name)
        if self.spec.packed_int8:
            lanes = (values[:, None] >> np.array([0, 8, 16, 24], values.dtype)).astype(np.int8)
            return np.pad(widen(lanes), [(0, 1), (0, 0)])
        values = round_to(values, self.spec.numerics.operands[position])
        return np.pad(of(values.conj() if self.spec.conjugate[position] else values), (0, 1))

    def _coordinate(self, label: str, indices: Indices) -> Any:
        rule = self.spec.sum.rule(label)
        if rule is None:
            return indices[label]
        inputs = [self._coordinate(each, indices) for each in rule.inputs]
        if isinstance(rule, Window):
            return inputs[0] * rule.axis.stride + inputs[1] * rule.axis.dilation - rule.axis.low
        return rule.size - 1 - inputs[0]

    def _flat(self, axes: Sequence[str], indices: Indices) -> np.ndarray:
        """The flat index of an array's element, or -1 in the padding."""
        flat, inside = 0, True
        for label in axes:
            coordinate, size = self._coordinate(label, indices), self.spec.sum.sizes[label]
            flat, inside = (
                flat * size + coordinate,
                inside & (coordinate >= 0) & (coordinate < size),
            )
        return np.where(inside, flat, -1)

    def _loop(self, together: Mapping[str, Any]) -> Iterator[Indices]:
        """Takes the labels that are not in `together` one value at a time."""
        loops = {label: size for label, size in self.spec.sum.loops if label not in together}
        for values in itertools.product(*map(range, loops.values())):
            yield dict(zip(loops, values, strict=True)) | dict(together)

    def sums(self, numerics: Numerics, of: Any = np.positive) -> np.ndarray:
        """Steps 1 to 4, with `of` applied to both operands."""
        sums, outputs = Sums(self.out_shape, numerics), self._outputs
        if self.alpha == 0 or outputs.size == 0:
            return sums.result()
        coordinates = np.unravel_index(outputs, self.spec.whole_shape or (1,))
        a, b = self._operand("a", of), self._operand("b", of)
        if sums.mode == "fast" and self._is_mostly_one_einsum:
            sums.add(sums.index, self._einsum(a[:-1], b[:-1]).ravel()[outputs], np.ones((), int))
            return sums.result()
        targets = sums.index[..., None] if self.spec.packed_int8 else sums.index
        for indices in self._loop(dict(zip(self.spec.sum.y, coordinates, strict=False))):
            sums.add(
                targets,
                a[self._flat(self._axes("a"), indices)],
                b[self._flat(self._axes("b"), indices)],
            )
        return sums.result()

    @property
    def _is_mostly_one_einsum(self) -> bool:
        """Whether a matmul of the whole is quicker than a loop for the wanted outputs."""
        problem = self.spec.sum
        # einsum would add up an index that one operand has alone first, which can lose a NaN.
        is_plain = not problem.rules and {*problem.summed} <= {*problem.x} & {*problem.w}
        is_dense = 64 * self._outputs.size >= math.prod(self.spec.whole_shape)
        return is_plain and is_dense and not self.spec.packed_int8

    def _einsum(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        problem, numbers = self.spec.sum, list(self.spec.sum.sizes)
        x, w, y = ([*map(numbers.index, axes)] for axes in (problem.x, problem.w, problem.y))
        a, b = a.reshape(problem.shape(problem.x)), b.reshape(problem.shape(problem.w))
        with np.errstate(all="ignore"):
            return np.asarray(np.einsum(a, x, b, w, y, optimize=True))

    def products(self) -> np.ndarray:
        """Every term of every wanted sum, as (output, term)."""
        problem = self.spec.sum
        outputs = np.unravel_index(self._outputs.reshape(-1, 1), self.spec.whole_shape or (1,))
        terms = np.unravel_index(np.arange(problem.terms), problem.shape(problem.summed) or (1,))
        indices = dict(zip(problem.y, outputs, strict=False))
        indices |= zip(problem.summed, terms, strict=False)
        a, b = (self._operand(n, np.positive)[self._flat(self._axes(n), indices)] for n in "ab")
        with np.errstate(all="ignore"):
            return np.broadcast_to(a * b, (self._outputs.size, problem.terms))

    def addend(self) -> np.ndarray | None:
        """The wanted elements of c, unless beta drops them."""
        return None if self.beta == 0 else widen(self.arrays["c"].ravel()[self._outputs])

    def _scaled(self, values: np.ndarray, scalar: np.ndarray) -> np.ndarray:
        if scalar == 0:
            return np.zeros_like(values)
        return values if scalar == 1 else multiply(values, scalar, self.spec.epilogue_dtype)

    def result(self, sums: np.ndarray | None = None) -> np.ndarray:
        """Steps 5 to 8 on these rounded sums, or else on its own."""
        value = self._scaled(self.sums(self.spec.numerics) if sums is None else sums, self.alpha)
        if (addend := self.addend()) is not None:
            with np.errstate(all="ignore"):
                value = round_to(value + self._scaled(addend, self.beta), self.spec.epilogue_dtype)
        return finish(value, self.spec.numerics, self.key, self._outputs)

    def gradients(self, cotangent: np.ndarray) -> dict[str, np.ndarray]:
        unrounded = self.adjoint(cotangent, self.spec.numerics.for_tangents())
        return {
            name: store(value, self.arrays[name].dtype.name) for name, value in unrounded.items()
        }

    def adjoint(
        self, cotangent: np.ndarray, numerics: Numerics, of: Any = np.positive
    ) -> dict[str, np.ndarray]:
        """The gradients before they are stored, with `of` applied to every factor."""
        whole = np.zeros(math.prod(self.spec.whole_shape), cotangent.dtype)
        whole[self._outputs] = cotangent
        gradients = {name: widen(np.zeros_like(array)) for name, array in self.arrays.items()}
        if "c" in gradients:
            gradients["c"] = of(self._scaled(whole, self.beta)).reshape(self.spec.whole_shape)
        for name in ("a", "b") if self.alpha != 0 else ():
            gradients[name] = self._operand_gradient(
                name, of(self._scaled(whole, self.alpha)), numerics, of
            )
        return gradients

    def _operand_gradient(
        self, name: str, cotangent: np.ndarray, numerics: Numerics, of: Any
    ) -> np.ndarray:
        problem, other = self.spec.sum, "b" if name == "a" else "a"
        sums, factor = Sums((self.arrays[name].size + 1,), numerics), self._operand(other, of)
        # With a window's tap fixed, the operand's labels reach each of its elements at most once.
        own = [problem.looped([label])[0] for label in self._axes(name)]
        for indices in self._loop(dict(zip(own, np.indices(problem.shape(own)), strict=True))):
            targets = sums.index[self._flat(self._axes(name), indices)]
            sums.add(
                targets,
                cotangent[self._flat(problem.y, indices)],
                factor[self._flat(self._axes(other), indices)],
            )
        gradient = sums.result()[:-1].reshape(self.arrays[name].shape)
        return gradient.conj() if self.spec.conjugate["ab".index(name)] else gradient
