"""The oracle and the report, and proof that each checker can fail."""

import dataclasses
from unittest import mock

import harness
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxconv
from jaxconv.ops import bilinear
from jaxconv.ops.implementations import IMPLEMENTATIONS
from jaxconv.sweep.contraction_trial import ContractionTrial
from jaxconv.sweep.conv_trial import ConvTrial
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


class ReportTest(parameterized.TestCase):
    def test_only_failures_are_listed_in_order(self):
        report, values = ValidationReport(), np.arange(12.0).reshape(3, 4)
        wrong = values.copy()
        wrong[0, 1], wrong[2, 3] = 1.5, 14
        self.assertFalse(report.check("first", wrong, values))
        self.assertTrue(report.check("equal", jnp.ones(3), np.ones(3, "float32")))
        self.assertTrue(report.check("loose", wrong, values, atol=np.abs(wrong - values), rtol=0))
        self.assertFalse(report.check("scalar", np.float32(1), np.float32(2)))
        first, scalar = report.errors
        self.assertEqual(dataclasses.astuple(first), ("first", 2, 12, 3.0, False, (2, 3), None))
        self.assertEqual((scalar.name, scalar.wrong_elements), ("scalar", 1))
        with self.assertRaisesRegex(AssertionError, r"2 of 4 checks failed\n.*2 of 12 .*16.67%"):
            report.raise_if_failed()

    @parameterized.parameters(
        (np.array([np.nan]), np.array([np.nan])),
        (np.array([1.0]), np.array([np.inf])),
        (np.array([np.inf]), np.array([np.inf])),
        (np.ones((2, 1)), np.ones((2, 2))),
        (np.ones(2, "float16"), np.ones(2, "float32")),
        (np.zeros(3), np.zeros(3)),
        (np.array([2**60]), np.array([2**60 + 1])),
    )
    def test_what_never_passes_by_default(self, actual, expected):
        self.assertFalse(ValidationReport().check("x", actual, expected, rtol=0))

    def test_callers_can_allow_zeros_and_matching_nonfinite_values(self):
        report, odd = ValidationReport(), np.array([np.nan, np.inf])
        self.assertTrue(report.check("zeros", np.zeros(3), np.zeros(3), allow_all_zero=True))
        self.assertTrue(report.check("same", odd, odd, allow_nonfinite=True))
        self.assertFalse(report.check("opposite", -odd, odd, allow_nonfinite=True))

    def test_bitwise_sees_the_sign_of_zero(self):
        report = ValidationReport()
        self.assertTrue(report.check_bitwise("nan", np.array([np.nan]), np.array([np.nan])))
        self.assertFalse(report.check_bitwise("zero", np.array([1, 0.0]), np.array([1, -0.0])))
        self.assertEqual(report.errors[0].worst_index, (1,))


def dropped_tap(run, x, w, *rest):
    return run(x, w.at[0, 0, 0].set(0), *rest)


def swapped_batch_and_channel(run, *arguments):
    y = run(*arguments)
    return y.swapaxes(0, -1).reshape(y.shape)


def bias_before_rounding(run, x, w, bias, residual, key, spec, target):
    late = spec.with_numerics(round_sum=None, round_result=spec.numerics.round_sum)
    return run(x, w, bias, residual, key, late, target)


class PlantedFaultTest(harness.TestCase):
    def failures(self, check, pattern="normal", **fields):
        defaults = {"size": [12], "batch": 2, "bias": True, "numerics": "ggml_cudnn"}
        report = ValidationReport()
        ConvTrial(harness.case(**defaults | fields, checks=[check]), pattern).run("xla", report)
        return [error.name for error in report.errors]

    def plant(self, fault):
        honest = IMPLEMENTATIONS["xla"]
        faulty = dataclasses.replace(honest, run=lambda *arguments: fault(honest.run, *arguments))
        self.enter_context(mock.patch.dict(IMPLEMENTATIONS, xla=faulty))

    @parameterized.product(pattern=["dyadic", "normal"], samples=[None, 4])
    def test_forward(self, pattern, samples):
        self.plant(dropped_tap)
        self.assertEqual(self.failures("forward", pattern, samples=samples), [f"{pattern} forward"])

    def test_forward_sees_tf32(self):
        self.plant(lambda run, *a: run(*a[:5], a[5].with_numerics(operands="tf32"), a[6]))
        self.assertNotEmpty(self.failures("forward", numerics={}))

    @parameterized.parameters(
        ("exact", "cancelling", "fast"),
        ("exact", "normal", "sequential"),
        ("sequential", "subnormal", "fast"),
    )
    def test_portable_modes_see_another_order(self, mode, pattern, planted):
        self.plant(lambda run, *a: run(*a[:5], a[5].with_numerics(accumulate=planted), a[6]))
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
            ContractionTrial(case, "normal").run("xla", report)
        self.assertLen(report.errors, 3)

    def test_batch(self):
        self.plant(swapped_batch_and_channel)
        self.assertLen(self.failures("batch"), 2)

    def test_fused(self):
        self.plant(bias_before_rounding)
        self.assertNotEmpty(self.failures("fused"))

    @parameterized.parameters("dyadic", "normal")
    def test_gradients(self, pattern):
        honest = bilinear.weight_gradient
        with mock.patch.object(bilinear, "weight_gradient", lambda *a: honest(*a) * 1.001):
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
