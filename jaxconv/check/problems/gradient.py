"""A problem for a backward kernel: one gradient of a convolution, a GEMM or a norm."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import numpy as np

from jaxconv.check import data, exactness, user_function
from jaxconv.check.problems.base import Arrays, Keywords, Problem
from jaxconv.check.problems.contraction import ContractionProblem
from jaxconv.check.problems.norms import NormProblem
from jaxconv.check.rows import Rows
from jaxconv.oracle import bounds, winograd
from jaxconv.oracle.gradient import VECTORS, Gradient, OutputSpec
from jaxconv.oracle.likely import Method
from jaxconv.oracle.rounding import widen
from jaxconv.spec import checks, formats
from jaxconv.spec.accumulate import tensor_cores
from jaxconv.spec.numerics import Numerics

NAMES = ("x", "w", "residual", *VECTORS, "a", "b")
_OPERANDS = {"x": ("dy", "w"), "w": ("x", "dy"), "a": ("dy", "b"), "b": ("a", "dy")}
_OWN_ROUNDINGS = ("round_sum", "round_result", "rounding", "out_dtype")
_WEIGHT_AXES = {"o": "output channel", "i": "input channel", "d": "frame tap", "h": "row tap"}
_WINDOW_ELEMENTS = 2**24


@dataclasses.dataclass(frozen=True, kw_only=True)
class GradientProblem(Problem[OutputSpec]):
    """The gradient of `forward`'s array `of`, from the gradient of its output, "dy".

    Attributes:
      roundings: Those of the gradient's own sums, which only a suspected fault has.
    """

    NOUN: ClassVar = "a gradient"
    ARRAYS: ClassVar = ("dy",)

    forward: Problem
    of: str
    roundings: Keywords = dataclasses.field(default_factory=dict)

    @classmethod
    def build(cls, forward: Problem, of: object) -> Self:
        if not forward.gradient_names():
            raise ValueError(
                f"gradient={of!r}, but there is no backward pass for integers, im2col, a chunk "
                "with a history, or a contraction with windows or an activation; leave it out."
            )
        name = checks.choice("gradient", of, forward.gradient_names())
        whole = {"chunks": None} if "chunks" in forward.config_keys() else {}
        forward = forward.changed(checks=["gradients"], gradients=[name], **whole)
        shared = {key: getattr(forward, key) for key in ("seed", "patterns", "rtol", "atol")}
        return cls(name=f"{forward.name}, gradient of {name}", forward=forward, of=name, **shared)

    def __post_init__(self) -> None:
        _ = self.as_case(), self.method  # Checks the patterns, and that a GPU has these formats.

    def as_case(self) -> Problem:
        return dataclasses.replace(self.forward, patterns=self.patterns)

    @property
    def layer(self) -> Any:
        return self.forward.layer

    @property
    def is_linear(self) -> bool:
        """Whether there is no norm or activation, whose derivative needs the forward pass."""
        spec = self.forward.spec()
        return isinstance(self.forward, ContractionProblem) or not (spec.norm or spec.activation)

    @property
    def _factors(self) -> tuple[str, ...]:
        is_norm = isinstance(self.forward, NormProblem)
        return ("dy",) if is_norm else _OPERANDS.get(self.of, ("dy",))

    def shapes(self) -> Arrays:
        every = {"dy": self.forward.output_type()} | self.forward.shapes()
        return {name: every[name] for name in (*self._factors, *(() if self.is_linear else every))}

    @property
    def operand_names(self) -> tuple[str, ...]:
        return self._factors if self._factors[1:] and self.is_linear else ()

    def _build_spec(self) -> OutputSpec:
        array = self.forward.shapes()[self.of]
        wide = formats.widened(self.forward.spec().numerics.accumulator)
        numerics = Numerics(accumulator=wide, **{"out_dtype": array.dtype.name} | self.roundings)
        return OutputSpec(array.shape, numerics, self.forward.is_bitwise)

    @functools.cached_property
    def layout_orders(self) -> dict[str, str]:
        return self._renamed(self.forward.layout_orders)

    @functools.cached_property
    def orders(self) -> dict[str, str]:
        return self._renamed(self.forward.orders)

    def _renamed(self, orders: dict[str, str]) -> dict[str, str]:
        renamed = {"dy" if name == "y" else name: order for name, order in orders.items()}
        return renamed | ({"y": orders[self.of]} if self.of in orders else {})

    @property
    def rows(self) -> Rows:
        shape = self.spec().out_shape
        if self.of == "w":
            order = self.layout_orders["w"]
            last = "column tap" if "h" in order else "tap"
            return Rows(shape, order.index("o"), tuple(_WEIGHT_AXES.get(a, last) for a in order))
        if self.of in VECTORS:
            return Rows(shape, None, ("channel",))
        if self.of in ("a", "b"):
            names = tuple(f"axis {axis} value" for axis in range(max(len(shape), 1)))
            return Rows(shape or (1,), None, names)
        return dataclasses.replace(self.forward.rows, shape=shape)

    @property
    def terms(self) -> int:
        if self.of == "residual":
            return math.prod(self.forward.spec().out_shape) // math.prod(self.spec().out_shape)
        if self.of == "x" and not self.layer:
            return 1
        if self.of in ("a", "b"):
            return self.forward.spec().sum.producing("x" if self.of == "a" else "w").terms
        if self.of != "x":
            is_gemm = isinstance(self.forward, ContractionProblem)
            return self.forward.rows.count // (self.rows.count if is_gemm else 1)
        geometry = self.layer.spec().geometry
        copies = math.prod(axis.copies for axis in geometry.axes)
        return geometry.taps * copies * geometry.out_channels // geometry.groups

    @property
    def flops(self) -> int:
        return self.forward.flops

    @property
    def sums_products(self) -> bool:
        return True

    @property
    def method(self) -> Method:
        method, gpu = self.forward.method, getattr(self.forward, "gpu", None)
        if not (gpu and self.operand_names):
            return dataclasses.replace(method, unit=None)
        unit = tensor_cores.unit_for(gpu, self.unit_formats, "float32")
        return dataclasses.replace(method, unit=unit)

    @property
    def allows_tf32(self) -> bool:
        return self.forward.allows_tf32 and bool(self.operand_names)

    @property
    def operand_formats(self) -> tuple[str, ...]:
        if not self.operand_names:
            return ()
        named = dict(zip(self.forward.operand_names, self.forward.operand_formats, strict=True))
        return tuple(named.get(name, self.shapes()["dy"].dtype.name) for name in self.operand_names)

    @property
    def unit_formats(self) -> tuple[str, ...]:
        named = dict(zip(self.forward.operand_names, self.forward.unit_formats, strict=True))
        dy = self.forward.spec().numerics.cotangents or self.shapes()["dy"].dtype.name
        return tuple(named.get(name, dy) for name in self.operand_names)

    @property
    def adds_directly(self) -> bool:
        return self.is_linear and self.forward.adds_directly

    def summed_axes(self) -> tuple[int | None, int | None]:
        if self.of == "x" and self.layer:
            return self.layout_orders["dy"].index("c"), self.layout_orders["w"].index("o")
        return (0, 0) if self.of == "w" else (None, None)

    def make_arrays(self, pattern: str) -> dict[str, np.ndarray]:
        if self.operand_names:
            return super().make_arrays(pattern)
        dy = self.shapes()["dy"]
        if pattern == data.EXACT_SUMS and self.is_linear and dy.dtype.name in formats.FORMATS:
            ones = jax.ShapeDtypeStruct((1,), dy.dtype)
            return {"dy": self._exact_arrays({"dy": dy, "": ones}, (dy.dtype.name,) * 2)["dy"]}
        pattern = "normal" if pattern == data.EXACT_SUMS else pattern
        inputs = {} if self.is_linear else self.forward.make_arrays(pattern)
        return inputs | {"dy": self.forward.cotangent_data(pattern, dy.shape, self.terms)}

    def changed(self, **keys: object) -> Self:
        own = {key: keys.pop(key) for key in _OWN_ROUNDINGS if key in keys}
        forward = self.forward.changed(**keys)
        return dataclasses.replace(self, forward=forward, roundings=self.roundings | own)

    def oracle(self, chosen: np.ndarray) -> Gradient:
        return self.oracles([chosen])[0]

    def oracles(self, parts: list[np.ndarray]) -> list[Any]:
        inputs = {
            name: self.arrays.get(name, np.broadcast_to(each.dtype.type(0), each.shape))
            for name, each in self.forward.shapes().items()
        }
        rows, every = self.forward.rows, np.arange(self.forward.rows.count)
        call: Any = self.forward.with_arrays(inputs).oracle(every)
        dy = widen(rows.gather(self.arrays["dy"], every))
        dz, shares = bounds.upstream_gradients(call, dy, self.of)
        upstream = shares.get(self.of, dz)
        elements = (np.ravel_multi_index(self.rows.indices(p), self.rows.shape) for p in parts)
        return [Gradient(self.spec(), call, self.of, dy, upstream, e, self.terms) for e in elements]

    def in_parts(self, chosen: np.ndarray) -> list[np.ndarray]:
        if self.of != "w" or not self.layer:
            return super().in_parts(chosen)
        return self._split(chosen, len(chosen) * self.terms * self.layer.groups / _WINDOW_ELEMENTS)

    def has_exact_sums(
        self, *, with_epilogue: bool, magnitude: Callable[[], float] | None = None
    ) -> bool:
        if not self.is_linear or (self.layer and winograd.axis_counts(self.layer.spec())):
            return False
        factors = [self.arrays[name] for name in self.operand_names or ("dy",)]
        if self.of in ("a", "b") and self.forward.definition()["alpha"] != 1:
            return False
        return exactness.is_exact(
            self.spec().numerics.accumulator,
            (self.terms, factors),
            operand_formats=self.operand_formats,
            magnitude=magnitude,
        )

    def essential_keywords(self) -> list[str]:
        if not self.is_linear:
            return self.forward.essential_keywords()
        needed = self.forward.essential_keywords() if self.operand_names else []
        return [key for key in needed if key not in ("bias", "bias_index", "residual", "c", "beta")]

    def function(self, implementation: str, **changes: Any) -> Callable[[Arrays], Any]:
        """Returns the gradient as a function of all the forward inputs and "dy".

        The implementation is a backward kernel, or a forward function in JAX or PyTorch.
        """
        return lambda arrays: self._call(implementation, dict(arrays))

    def _call(self, name: str, arrays: Arrays) -> Any:
        dy, is_users = arrays.pop("dy"), user_function.is_named(name)
        if not is_users or not (user_function.is_backward(name) or user_function.takes_torch(name)):
            return self.forward.gradient_function(name)(arrays, dy)[self.of]
        operands, keywords = self.forward.user_arguments(arrays)
        dy = self.to_memory("dy", dy)
        if user_function.is_backward(name):
            found = user_function.backward(name, operands, keywords, dy, self.forward.gradients)
            return self.from_memory("y", found[self.of])
        return self.from_memory("y", user_function.autograd(name, operands, keywords, dy, self.of))
