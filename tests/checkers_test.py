"""The oracle, and proof that each checker can fail."""

import dataclasses
from unittest import mock

import harness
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
