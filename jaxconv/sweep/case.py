"""One problem of a sweep. Its fields are the keys of a config."""

import dataclasses
import hashlib
import json
import math
from typing import Any

import jax

from jaxconv.ops.implementations import IMPLEMENTATIONS
from jaxconv.spec import checks, formats
from jaxconv.spec.conv import ConvSpec, build_conv_spec
from jaxconv.spec.layout import inverse, parse_layout
from jaxconv.spec.numerics import Numerics
from jaxconv.testing.data import PATTERNS

CHECKS = ("forward", "gradients", "fused", "repeat", "batch", "im2col")
_GEOMETRY_OPTIONS = ("stride", "padding", "padding_mode", "dilation", "layout")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Case:
    """Values are as TOML gives them, so that a case can be written to a result as it is."""

    name: str
    size: Any
    in_channels: int
    out_channels: int
    kernel: Any
    batch: int = 1
    stride: Any = 1
    padding: Any = "valid"
    padding_mode: Any = "zeros"
    dilation: Any = 1
    groups: int = 1
    layout: str = "channels_last"
    dtype: str = "float32"
    weight_dtype: str | None = None
    packed: bool = False
    bias: bool | str = False
    residual: bool | str = False
    activation: Any = "none"
    numerics: Any = dataclasses.field(default_factory=dict)
    workspace_limit: int | None = None
    implementations: Any = tuple(IMPLEMENTATIONS)
    patterns: Any = ("dyadic", "normal")
    checks: Any = ("forward",)
    samples: int | None = None
    seed: int = 0
    interpret: bool = False
    flop_share: float | None = None

    def __post_init__(self) -> None:
        for key, options in (
            ("implementations", IMPLEMENTATIONS),
            ("patterns", PATTERNS),
            ("checks", CHECKS),
        ):
            values = getattr(self, key)
            if not isinstance(values, list | tuple) or not values:
                raise TypeError(f"{key}={values!r}; pass a list with any of {', '.join(options)}.")
            chosen = dict.fromkeys(checks.choice(key, value, options) for value in values)
            object.__setattr__(self, key, tuple(chosen))
        for key in ("batch", "in_channels", "out_channels", "groups"):
            checks.integer(key, getattr(self, key), least=1)
        checks.integer("seed", self.seed, least=0)
        if self.samples is not None:
            checks.integer("samples", self.samples, least=0)
        for key in ("packed", "interpret"):
            if not isinstance(getattr(self, key), bool):
                raise TypeError(f"{key}={getattr(self, key)!r}; pass true or false.")
        share = self.flop_share
        if share is not None and not (type(share) in (int, float) and 0 < share < math.inf):
            raise ValueError(f"flop_share={share!r}; pass a positive number.")
        if self.in_channels % self.groups:
            raise ValueError(
                f"groups={self.groups} does not divide in_channels={self.in_channels}; pass a "
                "common divisor of in_channels and out_channels."
            )
        self.spec()

    @property
    def geometry_options(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in _GEOMETRY_OPTIONS}

    @property
    def options(self) -> dict[str, Any]:
        """Keyword arguments for `conv` and for the oracle."""
        return self.geometry_options | {
            "groups": self.groups,
            "activation": None if self.activation == "none" else self.activation,
            "numerics": _numerics(self.numerics),
            "workspace_limit": self.workspace_limit,
        }

    def shapes(self) -> dict[str, Any]:
        """x, w, and bias and residual if the case has them, in the case's layout."""
        sizes = self.size if isinstance(self.size, list) else [self.size]
        if not 1 <= len(sizes) <= 3:
            raise ValueError(f"size={self.size!r}; pass the sizes of 1 to 3 spatial axes.")
        sizes = [checks.integer("size", size, least=1) for size in sizes]
        taps = checks.per_axis("kernel", self.kernel, len(sizes))
        kernel = [checks.integer("kernel", count, least=1) for count in taps]
        layout, dtype = parse_layout(self.layout), formats.dtype_name("dtype", self.dtype)
        w_shape = (*kernel, self.in_channels // self.groups, self.out_channels)
        w_dtype = dtype if self.weight_dtype is None else self.weight_dtype
        shapes: dict[str, Any] = {
            "x": _shape(layout.stored((self.batch, *sizes, self.in_channels)), dtype),
            "w": _shape(
                tuple(w_shape[axis] for axis in inverse(layout.weight_axes(len(w_shape)))),
                formats.dtype_name("weight_dtype", w_dtype),
            ),
        }
        out_shape = build_conv_spec(**shapes, **self.options).out_shape
        for key, shape in (("bias", (self.out_channels,)), ("residual", out_shape)):
            if (value := getattr(self, key)) is not False:
                shapes[key] = _shape(
                    shape, dtype if value is True else formats.dtype_name(key, value)
                )
        return shapes

    def spec(self) -> ConvSpec:
        return build_conv_spec(**self.shapes(), **self.options)

    @property
    def needs_x64(self) -> bool:
        spec = self.spec()
        return "float64" in (
            spec.x_dtype,
            spec.w_dtype,
            spec.epilogue_dtype,
            spec.numerics.out_dtype,
        )

    def definition(self) -> dict[str, Any]:
        """Everything that decides a result, whichever implementations are listed beside it."""
        fields = dataclasses.asdict(self)
        del fields["implementations"]
        return fields

    def digest(self) -> str:
        """Leaves out defaults, so that adding a key to jaxconv does not orphan stored results."""
        defaults = {field.name: field.default for field in dataclasses.fields(self)}
        given = {key: value for key, value in self.definition().items() if value != defaults[key]}
        return hashlib.sha256(json.dumps(given, sort_keys=True).encode()).hexdigest()[:16]


def _shape(shape: tuple[int, ...], dtype: str) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, formats.FORMATS[dtype].dtype)


def _numerics(value: Any) -> Numerics:
    if isinstance(value, str):
        return Numerics.preset(value)
    if not isinstance(value, dict):
        raise TypeError(f"numerics={value!r}; pass a preset's name, or a table of Numerics fields.")
    checks.known_keys(value, ["preset", *(field.name for field in dataclasses.fields(Numerics))])
    fields = dict(value)
    if isinstance(fields.get("operands"), list):  # TOML has no null.
        fields["operands"] = [None if each == "none" else each for each in fields["operands"]]
    return (
        Numerics.preset(fields.pop("preset"), **fields)
        if "preset" in fields
        else Numerics(**fields)
    )
