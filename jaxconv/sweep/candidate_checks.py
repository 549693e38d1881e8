"""Checking a candidate at full size. Data is made, and whole outputs compared, on the device."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxconv.sweep import candidates, runner
from jaxconv.sweep.case import Arrays
from jaxconv.sweep.norm_case import NormCase
from jaxconv.testing import ValidationReport, bounds, data, oracle, propagation

_SAMPLES = 256
_SMALL_OUTPUTS = (2, 18, 18)  # On the last axes: enough for a second tile.
_STEP_SIX_ULPS = 32  # Of both sides, beside the norm's sum.


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _random(key: jax.Array, pattern: str, shape: Any, dtype: Any, scale: float) -> jax.Array:
    if pattern == "dyadic":
        return (jax.random.randint(key, shape, -4, 5) / 4).astype(dtype)
    return (jax.random.normal(key, shape) * scale).astype(dtype)


class Bench:
    """One case's arrays and expected results, which all its candidates share."""

    def __init__(self, case: Any) -> None:
        self.case, self.spec = case, candidates.spec_of(case)
        self._first_output: jax.Array | None = None
        self.arrays = functools.cache(self._arrays)

    def _arrays(self, pattern: str) -> Arrays:
        """The case's, and a cotangent "y"."""
        shapes = candidates.shapes_of(self.case) | {"y": self.case.output_type()}
        keys = jax.random.split(jax.random.key(self.case.seed % 2**32), len(shapes))
        scales = {"w": self.case.terms**-0.5}
        return {
            name: _random(key, pattern, each.shape, each.dtype, scales.get(name, 1.0))
            for key, (name, each) in zip(keys, shapes.items(), strict=True)
        }

    def operands(self, pattern: str) -> Arrays:
        return {name: each for name, each in self.arrays(pattern).items() if name != "y"}

    def function(self, implementation: str) -> Callable[[Arrays], jax.Array]:
        return lambda arrays: self.case.function(implementation)(self.case.prepared(arrays))

    @functools.cached_property
    def _exact_output(self) -> jax.Array:
        """cuDNN may use Winograd's method, which is not exact on dyadic data. A matmul is."""
        name = "reference" if isinstance(self.case, NormCase) else "im2col"
        return jax.jit(self.function(name))(self.operands("dyadic"))

    def _check_dyadic(self, y: jax.Array, report: ValidationReport) -> None:
        rtol = atol = 0.0
        if self.spec.norm or self.spec.activation:  # The sums are still exact.
            ulps = _STEP_SIX_ULPS + (self.spec.norm.channels if self.spec.norm else 0)
            numerics = self.spec.numerics
            atol = ulps * propagation.ulp("float32")
            rtol = atol + propagation.ulp(numerics.round_result or numerics.out_dtype)
        report.check("dyadic", y, self._exact_output, rtol=rtol, atol=atol, allow_nonfinite=True)

    @functools.cached_property
    def _sampled(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Positions of the channels-last output, the oracle's rows there, and their bounds."""
        arrays, shape = self.operands("normal"), list(self.spec.out_shape)
        del shape[self.spec.channel_axis]
        positions = data.sample_positions(tuple(shape), _SAMPLES, data.stream(self.case.seed, 2))
        if isinstance(self.case, NormCase):
            rows = self._rows(arrays["x"], positions), np.asarray(arrays["gamma"])
            options = self.case.options | {"layout": "channels_last"}
            expected = oracle.rms_norm(*rows, **options)
            return positions, expected, bounds.rms_norm_error_bound(*rows, **options)
        arguments = {"bias": None} | self.case.arguments(arrays)
        problem = oracle.problem_of(**arguments, positions=positions, op=self.case.OP)
        return positions, problem.result(), bounds.forward_bound(problem)

    def _rows(self, array: jax.Array, positions: np.ndarray) -> np.ndarray:
        return np.asarray(jnp.moveaxis(array, self.spec.channel_axis, -1)[tuple(positions.T)])

    def check_forward(self, run: Callable[[Arrays], jax.Array]) -> ValidationReport:
        report, dyadic, normal = ValidationReport(), *map(self.operands, ("dyadic", "normal"))
        # The next output is likely to get this one's memory, so what it skips will be NaN.
        poisoned = run(dyadic | {"x": jnp.full_like(dyadic["x"], jnp.nan)})
        poisoned.block_until_ready().delete()
        self._check_dyadic(run(dyadic), report)
        y, (positions, expected, bound) = run(normal), self._sampled
        report.check("normal", self._rows(y, positions), expected, rtol=0, atol=bound)
        for _ in range(2):
            report.check_bitwise("repeat", run(normal), y)
        if self._first_output is not None:
            report.check_bitwise("against the first candidate that passed", y, self._first_output)
        elif report.ok:
            self._first_output = y
        return report

    def _small_case(self) -> Any:
        axes = self.case.spec().geometry.axes
        most = zip(axes, _SMALL_OUTPUTS[-len(axes) :], strict=True)
        size = [axis.size - axis.stride * max(axis.out - outputs, 0) for axis, outputs in most]
        changes = {"batch": min(self.case.batch, 2), "samples": _SAMPLES, "checks": ["gradients"]}
        return dataclasses.replace(self.case, size=[max(each, 1) for each in size], **changes)

    def check_backward(self) -> ValidationReport:
        """Whole gradients without step 6, where they are exact. The bound on a small copy."""
        report = ValidationReport()
        linear = dataclasses.replace(self.case, norm=False, activation="none", checks=["gradients"])

        def gradients(implementation: str, pattern: str) -> Arrays:
            arrays = {name: a for name, a in self.operands(pattern).items() if name != "gamma"}
            return linear.gradient_function(implementation)(arrays, self.arrays(pattern)["y"])

        first, second = (gradients("pallas", "normal") for _ in range(2))
        actual, expected = (gradients(name, "dyadic") for name in ("pallas", "im2col"))
        for name in actual:
            report.check_bitwise(
                f"repeat of d{name}", second[name], first[name], allow_all_zero=True
            )
            options: Any = {"rtol": 0, "atol": 0, "allow_all_zero": True, "allow_nonfinite": True}
            report.check(f"dyadic d{name}", actual[name], expected[name], **options)
        runner.trial_of(self._small_case(), "normal", transform=jax.jit).run("pallas", report)
        return report
