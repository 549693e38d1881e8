"""Checks a candidate at full size. Data is made, and whole outputs compared, on the device."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxconv.check import data, judge
from jaxconv.check.problems import Arrays, ConvProblem, RmsNormProblem
from jaxconv.check.report import ValidationReport
from jaxconv.sweep.checks import Checks
from jaxconv.sweep.tune import candidates

_SAMPLES = 256
_BITWISE_PATTERNS = ("normal", "cancelling", *data.EXTREME_PATTERNS)
_SMALL_OUTPUTS = (2, 18, 18)  # On the last axes: enough for a second tile.


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _random(
    key: jax.Array, pattern: str, shape: tuple[int, ...], dtype: np.dtype, scale: float
) -> jax.Array:
    if pattern == "dyadic":
        return (jax.random.randint(key, shape, -4, 5) / 4).astype(dtype)
    return (jax.random.normal(key, shape) * scale).astype(dtype)


class DeviceChecks:
    """One problem's arrays and expected results, which all its candidates share."""

    def __init__(self, problem: candidates.Tunable) -> None:
        self.problem = problem
        self._first_output: jax.Array | None = None
        self._arrays = functools.cache(self._make_arrays)
        self._emulated = functools.cache(self._emulate)
        self._emulation = jax.jit(self.function("xla"))

    def _make_arrays(self, pattern: str) -> Arrays:
        """Returns the inputs, and a cotangent "y"."""
        shapes = candidates.shapes_of(self.problem) | {"y": self.problem.output_type()}
        keys = jax.random.split(jax.random.key(self.problem.seed % 2**32), len(shapes))
        scales = {"w": self.problem.terms**-0.5}
        return {
            name: _random(key, pattern, each.shape, each.dtype, scales.get(name, 1.0))
            for key, (name, each) in zip(keys, shapes.items(), strict=True)
        }

    def _emulate(self, pattern: str) -> tuple[Arrays, jax.Array]:
        """Returns inputs, and the output of a portable mode's pure-JAX sums."""
        arrays = self.operands("normal") | self.problem.make_arrays(pattern)
        return arrays, self._emulation(arrays)

    def operands(self, pattern: str) -> Arrays:
        return {name: each for name, each in self._arrays(pattern).items() if name != "y"}

    def function(self, implementation: str) -> Callable[[Arrays], jax.Array]:
        return lambda arrays: self.problem.function(implementation)(self.problem.prepared(arrays))

    @functools.cached_property
    def _exact_output(self) -> jax.Array:
        """The output on dyadic data, by a matmul: cuDNN may use Winograd's method, which rounds."""
        name = "reference" if isinstance(self.problem, RmsNormProblem) else "im2col"
        return jax.jit(self.function(name))(self.operands("dyadic"))

    @functools.cached_property
    def _judge(self) -> judge.Judge:
        problem = self.problem.with_arrays(jax.device_get(self.operands("normal")))
        return judge.Judge(problem, problem.rows.sample(_SAMPLES, problem.seed, 2))

    def check_forward(self, run: Callable[[Arrays], jax.Array]) -> ValidationReport:
        report, dyadic, normal = ValidationReport(), *map(self.operands, ("dyadic", "normal"))
        # The next output is likely to get this one's memory, so what it skips will be NaN.
        poisoned = run(dyadic | {"x": jnp.full_like(dyadic["x"], jnp.nan)})
        poisoned.block_until_ready().delete()
        y, (rtol, atol) = run(dyadic), judge.tolerances_on_exact_sums(self.problem)
        report.check("dyadic", y, self._exact_output, rtol=rtol, atol=atol, allow_nonfinite=True)
        self._judge.check_output(report, "normal", y := run(normal))
        for pattern in _BITWISE_PATTERNS if self.problem.spec().numerics.is_portable else ():
            arrays, expected = self._emulated(pattern)
            report.check_bitwise(f"{pattern} data", run(arrays), expected, allow_all_zero=True)
        for _ in range(2):
            report.check_bitwise("repeat", run(normal), y)
        if self._first_output is not None:
            report.check_bitwise("against the first candidate that passed", y, self._first_output)
        elif report.ok:
            self._first_output = y
        return report

    def check_backward(self) -> ValidationReport:
        """Checks whole gradients with no norm or activation, and all of a smaller problem."""
        assert isinstance(self.problem, ConvProblem)
        report = ValidationReport()
        linear = self.problem.changed(norm=False, activation="none", checks=["gradients"])

        def gradients(implementation: str, pattern: str) -> Arrays:
            arrays = {name: a for name, a in self.operands(pattern).items() if name != "gamma"}
            return linear.gradient_function(implementation)(arrays, self._arrays(pattern)["y"])

        first, second = (gradients("pallas", "normal") for _ in range(2))
        actual, expected = (gradients(name, "dyadic") for name in ("pallas", "im2col"))
        for name in actual:
            report.check_bitwise(
                f"repeat of d{name}", second[name], first[name], allow_all_zero=True
            )
            judge.Judge(linear).compare(report, f"dyadic d{name}", actual[name], expected[name], 0)
        Checks(_smaller(self.problem), "normal", jax.jit).run("pallas", report)
        return report


def _smaller(problem: ConvProblem) -> ConvProblem:
    axes = problem.spec().geometry.axes
    most = zip(axes, _SMALL_OUTPUTS[-len(axes) :], strict=True)
    size = [max(axis.size - axis.stride * max(axis.out - n, 0), 1) for axis, n in most]
    return dataclasses.replace(
        problem, size=size, batch=min(problem.batch, 2), samples=_SAMPLES, checks=["gradients"]
    )
