"""`Space`: which numbers of a problem a search may vary, and the problem that they describe."""

import dataclasses
from collections.abc import Collection

from jaxconv.check import building
from jaxconv.check.errors import InputError, located
from jaxconv.check.problems import CausalProblem, ContractionProblem, Keywords, Problem
from jaxconv.check.problems.base import sizes
from jaxconv.spec import checks, subscripts
from jaxconv.spec.summation import Window
from jaxconv.sweep import generate

type Variable = tuple[str, int]  # A key, and which of its entries.
type Shape = dict[Variable, int]  # Channels are counted for each group.

DEFAULT_RANK = 2
# Each option, and the keyword through which a user's function gets it.
OPTIONS = {
    "groups": "groups",
    "stride": "stride",
    "dilation": "dilation",
    "output_padding": "padding",
    "padding": "padding",
}
# The keys that vary, in the order of shrinking. "index" stands for a contraction's indices.
KEYS = (*OPTIONS, "batch", "kernel", "out_channels", "in_channels", "channels", "index", "size")
_PER_AXIS = ("size", "kernel", "stride", "dilation", "output_padding")
# A PROBLEM's values for these suit only its own sizes.
_TIED_TO_SIZES = ("chunks", "history_length", "samples", "residual_shape")
# Longer than any kernel, and a multiple of every usual stride.
_LONG_AXIS = 720720 * 16


def least(variable: Variable) -> int:
    """Returns a variable's smallest value, which is also an option's default."""
    return 0 if variable[0] in ("padding", "output_padding") else 1


class Space:
    """The problems that differ from one another only in the sizes that no flag has fixed.

    Attributes:
      rank: The number of spatial axes, or of a contraction's windows.
      variables: The numbers that vary, in the order of `KEYS`.
      factors: Lists of variables whose product a kernel may cut into tiles.
    """

    def __init__(
        self,
        base: Problem | None,
        fixed: Keywords,
        *,
        rank: int | None,
        not_taken: Collection[str],
        pattern: str | None,
        most_products: int,
    ) -> None:
        self.kind, self.most_products = building.kind_of(base, fixed), most_products
        self._base, self._pattern, self._indices = base, pattern, None
        keys = self.kind.config_keys()
        if "subscripts" in keys:
            if rank is not None:
                raise InputError(f"--rank={rank} does not apply to a contraction; leave it out.")
            self._indices = _Indices(base, fixed)
        self.rank = len(self._indices.windows) if self._indices else _rank(rank, base, fixed)
        left_out = [key for key, keyword in OPTIONS.items() if keyword in not_taken]
        self.variables = [
            (key, entry)
            for key in KEYS
            if key in keys and key not in fixed and key not in left_out
            for entry in range(self._entries(key))
        ]
        if self._indices:
            self.variables += self._indices.variables
            factors = self._indices.factors
        else:
            products = ("batch", "size"), ("size",), ("kernel", "in_channels")
            factors = [[v for v in self.variables if v[0] in each] for each in products]
        self.factors = [each for each in factors if len(each) > 1]
        defaults = {field.name: field.default for field in dataclasses.fields(self.kind)}
        reset = [key for key in (*OPTIONS, *_TIED_TO_SIZES) if key in keys]
        self._fixed = {key: 1 if key == "groups" else defaults[key] for key in reset} | fixed
        with located("--groups"):
            self._groups = checks.integer("groups", fixed.get("groups", 1), least=1)

    def _entries(self, key: str) -> int:
        padded = self.rank - issubclass(self.kind, CausalProblem)  # A stream's first axis is not.
        if key in ("padding", "output_padding"):
            return 2 * padded if key == "padding" else padded  # Low and high.
        return self.rank if key in _PER_AXIS else 1

    def keys(self, shape: Shape) -> Keywords:
        """Returns the config keys that a shape sets. Those of each axis are always lists."""
        entries: dict[str, list[int]] = {}
        for key, entry in self.variables:
            entries.setdefault(key, []).append(shape[key, entry])
        keys: Keywords = {}
        for key, values in reversed(entries.items()):
            if key == "padding":
                keys[key] = [values[i : i + 2] for i in range(0, len(values), 2)]
            elif key in ("in_channels", "out_channels", "channels"):
                keys[key] = values[0] * shape.get(("groups", 0), self._groups)
            else:
                keys[key] = values if key in _PER_AXIS else values[0]
        if self._indices is None:
            return keys
        return self._indices.keys(shape) | {key: keys[key] for key in keys if key in OPTIONS}

    def problem(self, shape: Shape) -> Problem:
        """Returns a shape's problem. Raises `InputError` if there can be no such problem."""
        problem = self._built(shape)
        problem.require_memory(generate.WORKING_BYTES)
        with located(f"--pattern={self._pattern}"):
            return problem.with_pattern(self._pattern)

    def _built(self, shape: Shape) -> Problem:
        return building.from_keys(self._base, self._fixed | self.keys(shape))

    def check(self, shape: Shape) -> None:
        """Raises `InputError` if a shape is invalid, or has too many products."""
        problem = self._built(shape)
        products = problem.output_type().size * max(problem.terms, 1)
        if self.variables and products > self.most_products:
            raise InputError(
                f"the flags leave no shape with at most --products={self.most_products}; raise "
                f"that to {products} or more, or fix smaller sizes."
            )

    def input_to_output(self, shape: Shape) -> Shape:
        """Returns the shape with the output's spatial sizes in place of the input's."""
        outputs = _output_sizes(self._built(shape))
        return shape | {("size", i): n for i, n in enumerate(outputs) if ("size", i) in shape}

    def output_to_input(self, shape: Shape) -> Shape:
        """The inverse of `input_to_output`, or the nearest shape that has a larger output."""
        axes = [variable for variable in shape if variable[0] == "size"]
        if not axes:
            return shape
        # In every kind of problem an output grows linearly with its input, so two points suffice.
        near, far = (
            self.input_to_output(shape | dict.fromkeys(axes, size))
            for size in (_LONG_AXIS, 2 * _LONG_AXIS)
        )
        return shape | {
            axis: max(_LONG_AXIS - (near[axis] - shape[axis]) * _LONG_AXIS // growth, 1)
            for axis in axes
            if (growth := far[axis] - near[axis])
        }


def _output_sizes(problem: Problem) -> tuple[int, ...]:
    """Returns the output's size on each axis that a kernel slides over."""
    spec = problem.as_case().spec()
    if isinstance(problem, ContractionProblem):
        return tuple(rule.axis.out for rule in spec.sum.rules if isinstance(rule, Window))
    return spec.geometry.y_shape[1:-1] if hasattr(spec, "geometry") else ()


def _rank(given: int | None, base: Problem | None, fixed: Keywords) -> int:
    """Returns the number of spatial axes: `--rank`, or what the flags or else PROBLEM imply."""

    def length(value: object) -> int:
        return len(value) if isinstance(value, list | tuple) else 1

    if given and given > 3:
        raise InputError(f"--rank={given} is too many spatial axes; pass 1, 2 or 3.")
    for key in _PER_AXIS:
        if key in fixed and (key == "size" or length(fixed[key]) > 1):
            if given not in (None, rank := length(fixed[key])):
                raise InputError(
                    f"--rank={given}, but --{key}={fixed[key]} is for a rank of {rank}; give it "
                    "one value for each spatial axis."
                )
            return rank
    return given or (length(base.definition()["size"]) if base else DEFAULT_RANK)


class _Indices:
    """The axes of a contraction's operands, as variables. A window's axis is a "size"."""

    def __init__(self, base: Problem | None, fixed: Keywords) -> None:
        stated = (base.definition() if base else {}) | fixed
        if "subscripts" not in stated:
            raise InputError("a contraction needs its indices; pass --subscripts='ik,kj->ij'.")
        text = stated["subscripts"]
        shapes = {name: stated.get(f"{name}_shape") if "..." in text else None for name in "ab"}
        with located("the problem"):
            if "..." in text and None in shapes.values():
                raise ValueError(
                    f"subscripts={text!r} does not say how many axes '...' has; name them with "
                    "letters, or pass a PROBLEM."
                )
            terms = subscripts.parse(text, shapes | {"c": None})
            self._known = {
                axis: size
                for name in "ab"
                if (key := f"{name}_shape") in fixed
                for axis, size in zip(terms[name], sizes(key, fixed[key]), strict=False)
            }
        self._terms = {f"{n}_shape": terms[n] for n in "ab" if f"{n}_shape" not in fixed}
        axes = [*terms["a"], *terms["b"]]
        self.windows = [axis for axis in axes if len(axis) > 1]
        self._variables = {
            axis: ("size", self.windows.index(axis)) if len(axis) > 1 else ("index", number)
            for number, axis in enumerate(dict.fromkeys(axes))
            if axis not in self._known
        }
        self.variables = sorted(self._variables.values())
        # A matrix product's M, N, K and batch: indices that appear in the same arrays.
        roles: dict[tuple[bool, ...], list[Variable]] = {}
        for axis, variable in self._variables.items():
            role = tuple(any(axis[0] in each for each in terms[name]) for name in "abc")
            roles.setdefault(role, []).append(variable)
        output = [each for role, variables in roles.items() if role[2] for each in variables]
        self.factors = [sorted(each) for each in (*roles.values(), output)]

    def keys(self, shape: Shape) -> Keywords:
        found = self._known | {axis: shape[each] for axis, each in self._variables.items()}
        return {key: [found[axis] for axis in term] for key, term in self._terms.items()}
