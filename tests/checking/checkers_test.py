"""The oracle, and proof that each checker can fail."""

import dataclasses
import functools
from unittest import mock

import harness
import numpy as np
from absl.testing import absltest, parameterized

import jaxconv
from jaxconv.check.problems import CausalProblem, RmsNormProblem, TransposedProblem
from jaxconv.dispatch import implementations
from jaxconv.dispatch.implementations import IMPLEMENTATIONS
from jaxconv.sweep.checks import Checks
from jaxconv.testing import ValidationReport, oracle


class OracleTest(harness.TestCase):
    @parameterized.parameters(
        ("zeros", [0, 0, 1, 2, 3, 0]),
        ("replicate", [1, 1, 1, 2, 3, 3]),
        ("reflect", [3, 2, 1, 2, 3, 2]),
        ("circular", [2, 3, 1, 2, 3, 1]),
    )
    def test_padding_by_hand(self, mode, expected):
        x = np.array([[[1.0], [2.0], [3.0]]])
        y = oracle.conv(x, np.ones((1, 1, 1)), padding=[(2, 1)], padding_mode=mode)
        self.assert_values(y.ravel(), expected)

    def test_chosen_positions(self):
        x, w = harness.dyadic((2, 3, 5, 6)), harness.dyadic((4, 3, 3, 3))
        options = {
            "layout": "channels_first",
            "padding": 1,
            "residual": harness.dyadic((2, 4, 5, 6)),
        }
        whole = oracle.conv(x, w, **options)
        rows = oracle.conv(x, w, positions=[[1, 4, 0], [0, 2, 5]], **options)
        self.assert_bitwise(rows, np.stack([whole[1, :, 4, 0], whole[0, :, 2, 5]]))

    @parameterized.parameters(
        ([[0, 3]], "outside the output"), ([[0, -1]], "outside"), ([0, 1], r"\(P, 2\)")
    )
    def test_bad_positions(self, positions, message):
        with self.assertRaisesRegex(ValueError, message):
            oracle.conv(np.ones((1, 5, 1)), np.ones((3, 1, 1)), positions=positions)


def dropped_tap(run, operands, *rest):
    return run(operands._replace(w=operands.w.at[0, 0, 0].set(0)), *rest)


def swapped_batch_and_channel(run, *arguments):
    return [y.swapaxes(0, -1).reshape(y.shape) for y in run(*arguments)]


def bias_before_rounding(run, operands, spec, target):
    return run(operands, spec.with_numerics(round_sum=None, round_result="float16"), target)


def with_numerics(**changes):
    return lambda run, operands, spec, target: run(operands, spec.with_numerics(**changes), target)


def with_norm(**changes):
    def fault(run, operands, spec, target):
        return run(operands, spec.replace(norm=dataclasses.replace(spec.norm, **changes)), target)

    return fault


class PlantedFaultTest(harness.TestCase):
    def failures(self, check, pattern="normal", **fields):
        defaults = {"size": [12], "batch": 2, "bias": True, "numerics": "ggml_cudnn"}
        return self.failures_of(harness.case(**defaults | fields, checks=[check]), pattern)

    def failures_of(self, case, pattern="normal"):
        report = ValidationReport()
        Checks(case, pattern).run("xla", report)
        return [error.name for error in report.errors]

    def plant(self, fault):
        honest = IMPLEMENTATIONS["xla"]
        faulty = dataclasses.replace(honest, forward=functools.partial(fault, honest.forward))
        self.enter_context(mock.patch.dict(IMPLEMENTATIONS, xla=faulty))

    @parameterized.product(pattern=["dyadic", "normal"], samples=[None, 4])
    def test_forward(self, pattern, samples):
        self.plant(dropped_tap)
        self.assertEqual(self.failures("forward", pattern, samples=samples), [f"{pattern} forward"])

    def test_forward_sees_tf32(self):
        self.plant(with_numerics(operands="tf32"))
        self.assertNotEmpty(self.failures("forward", numerics={}))

    @parameterized.parameters(
        ("exact", "cancelling", "fast"),
        ("exact", "normal", "sequential"),
        ("sequential", "subnormal", "fast"),
    )
    def test_portable_modes_see_another_order(self, mode, pattern, planted):
        self.plant(with_numerics(accumulate=planted))
        self.assertLen(
            self.failures("forward", pattern, numerics={"accumulate": mode}, bias=False), 1
        )

    @parameterized.parameters("float32", "complex64")
    def test_the_contraction_bounds_see_one_part_in_ten_thousand(self, dtype):
        case = harness.contraction(
            "ik,kj->ij", [4, 9], [9, 5], dtype=dtype, checks=["forward", "gradients"]
        )
        honest, report = jaxconv.contract, ValidationReport()
        with mock.patch.object(jaxconv, "contract", lambda *a, **k: honest(*a, **k) * 1.0001):
            Checks(case, "normal").run("xla", report)
        self.assertLen(report.errors, 3)

    @parameterized.parameters({"channels": 97}, {"eps": 1e-3}, {"eps": 0.7, "clamp": True})
    def test_the_bound_sees_another_fused_norm(self, **changes):
        fields = {"norm": {"eps": 0.7 if "clamp" in changes else 1e-8}, "out_channels": 96}
        self.plant(with_norm(**changes))
        self.assertLen(self.failures("forward", numerics={}, **fields), 1)

    def test_prenorm(self):
        self.plant(lambda run, operands, spec, at: run(operands, spec, at)[:1] * spec.results)
        self.assertEqual(self.failures("prenorm", norm=True), ["normal prenorm"])

    def test_the_norm_bounds_see_one_part_in_ten_thousand(self):
        case = RmsNormProblem(name="test", size=[5], channels=96, checks=["forward", "gradients"])
        honest = jaxconv.rms_norm
        with mock.patch.object(jaxconv, "rms_norm", lambda **a: honest(**a) * 1.0001):
            self.assertLen(self.failures_of(case), 3)

    def test_a_norm_that_rounds_twice(self):
        case = RmsNormProblem(
            name="test", size=[50], channels=96, out_dtype="bfloat16", checks=["fused"]
        )
        honest = jaxconv.rms_norm

        def twice(out_dtype, **arguments):
            first = "float16" if out_dtype == "bfloat16" else out_dtype
            return honest(**arguments, out_dtype=first).astype(out_dtype)

        with mock.patch.object(jaxconv, "rms_norm", twice):
            self.assertLen(self.failures_of(case), 1)

    def test_a_transposed_kernel_that_is_flipped(self):
        self.plant(lambda run, operands, *rest: run(operands._replace(w=operands.w[::-1]), *rest))
        self.assertLen(self.failures("forward", kind=TransposedProblem, stride=2), 1)

    @harness.exhaustive
    def test_whole_sees_a_forgotten_history(self):
        honest, fields = (
            jaxconv.causal_conv,
            {"chunks": [5, 7], "numerics": {"accumulate": "exact"}},
        )
        with mock.patch.object(jaxconv, "causal_conv", lambda history=None, **a: honest(**a)):
            self.assertEqual(self.failures("whole", kind=CausalProblem, **fields), ["normal whole"])

    def test_batch(self):
        self.plant(swapped_batch_and_channel)
        self.assertLen(self.failures("batch"), 2)

    def test_fused(self):
        self.plant(bias_before_rounding)
        self.assertNotEmpty(self.failures("fused"))

    @parameterized.parameters("dyadic", "normal")
    def test_gradients(self, pattern):
        honest = implementations.weight_gradient
        with mock.patch.object(implementations, "weight_gradient", lambda *a: honest(*a) * 1.001):
            self.assertEqual(self.failures("gradients", pattern), [f"{pattern} gradients of w"])

    def test_repeat(self):
        honest, noise = jaxconv.conv, iter(range(9))
        with mock.patch.object(jaxconv, "conv", lambda **a: honest(**a) + 1e-6 * next(noise)):
            self.assertLen(self.failures("repeat"), 2)

    def test_im2col(self):
        honest = jaxconv.im2col
        with mock.patch.object(jaxconv, "im2col", lambda *a, **k: honest(*a, **k)[..., ::-1]):
            self.assertLen(self.failures("im2col"), 2)


if __name__ == "__main__":
    absltest.main()
