"""Planted faults get their names, and right or noisy outputs get none.

The faulty kernels are plain NumPy in float32, so their sums have noise of their own.
"""

from unittest import mock

import harness
import numpy as np
from absl.testing import absltest, parameterized

from jaxconv import Numerics
from jaxconv.check.judge import Judge
from jaxconv.check.problems import TransposedProblem, base, conv
from jaxconv.testing import ValidationReport, contraction_error_bound, error_bound, oracle

HALF_SUM = {"round_sum": "float16"}


def kernel(x, w, pad=((1, 1), (1, 1)), mode="constant", accumulator="float32", seed=None):
    """The sums of a channels-first 2-D layer, one channel and tap at a time."""
    x = np.pad(x.astype("float32"), [(0, 0), (0, 0), *pad], mode)
    rows, columns = (size - taps + 1 for size, taps in zip(x.shape[2:], w.shape[2:], strict=True))
    total, steps = (
        np.zeros((len(x), len(w), rows, columns), accumulator),
        [*np.ndindex(w.shape[1:])],
    )
    for c, r, s in steps if seed is None else np.random.default_rng(seed).permutation(steps):
        window = x[:, None, c, r : r + rows, s : s + columns]
        total = (total + window * w[:, c, r, s, None, None].astype("float32")).astype(accumulator)
    return total.astype("float32")


def masked(values, low_bits, half_up=False):
    codes = values.astype("float32").view("u4") + half_up * np.uint32(1 << low_bits - 1)
    return (codes >> low_bits << low_bits).view("f4")


def filled(y, where, value=0):
    y = y.copy()
    y[where] = value
    return y


def half(values):
    return values.astype("float16").astype("float32")


def judged(case, y, arrays, samples=None):
    judge = Judge(case.with_arrays(arrays), case.rows.sample(samples) if samples else None)
    return judge.verdict(np.asarray(y).astype(case.spec().numerics.out_dtype))


def layer(**fields):
    defaults = {"size": [6, 7], "batch": 3, "in_channels": 5, "out_channels": 10, "padding": 1}
    case = harness.case(**defaults | {"bias": True, "layout": "channels_first"} | fields)
    arrays = case.make_arrays("normal")
    return case, arrays, (arrays["x"], arrays["w"], arrays["bias"].astype("f")[:, None, None])


def nhwc_as_nchw(x):
    return np.moveaxis(x.reshape(len(x), *x.shape[2:], -1), -1, 1)


def swapped(y):
    return y.swapaxes(0, 1).reshape(y.shape)


ANY_DTYPE = {
    "batch and channel swapped: .*cnhw": lambda x, w, b: swapped(kernel(x, w) + b),
    "wrong layout: y was written as nhwc, not nchw$": lambda x, w, b: np.moveaxis(
        kernel(x, w) + b, 1, -1
    ).reshape(3, 10, 6, 7),
    "wrong layout: x was read as nhwc, not nchw$": lambda x, w, b: kernel(nhwc_as_nchw(x), w) + b,
    "wrong layout: x was read as nhwc.* w was read as ohwi": lambda x, w, b: (
        kernel(nhwc_as_nchw(x), nhwc_as_nchw(w)) + b
    ),
    "flipped kernel: .* h and w": lambda x, w, b: kernel(x, w[..., ::-1, ::-1]) + b,
    "flipped kernel: .*along w": lambda x, w, b: kernel(x, w[..., ::-1]) + b,
    "wrong padding mode: .*'reflect'": lambda x, w, b: kernel(x, w, mode="reflect") + b,
    "wrong padding mode: .*'replicate'": lambda x, w, b: kernel(x, w, mode="edge") + b,
    r"wrong padding side: .*=\[\(0, 2\), \(1, 1\)": lambda x, w, b: (
        kernel(x, w, [(0, 2), (1, 1)]) + b
    ),
    "bias missing": lambda x, w, b: kernel(x, w),
    "bias added after a rounding: .* float16": lambda x, w, b: half(kernel(x, w)) + b,
    "half-precision accumulator: .* float16 after each": lambda x, w, b: (
        kernel(x, w, accumulator="float16") + b
    ),
    "half-precision accumulator: .*bfloat16": lambda x, w, b: (
        kernel(x, w, accumulator="bfloat16") + b
    ),
    "unwritten tail tile: the last 2 of 10 channels hold only 0": lambda x, w, b: filled(
        kernel(x, w) + b, np.s_[:, 8:]
    ),
    "unwritten tail tile: .*3 of 7 columns and .*1 of 10 channels.* nan": lambda x, w, b: filled(
        filled(kernel(x, w) + b, np.s_[..., 4:], np.nan), np.s_[:, 9:], np.nan
    ),
    "unwritten tail tile: the last 2 of 126 positions of the batch": lambda x, w, b: filled(
        kernel(x, w) + b, np.s_[-1, :, -1, -2:], -7
    ),
    "nothing written": lambda x, w, b: 0 * kernel(x, w) + 0,
}


class PlantedFaultTest(parameterized.TestCase):
    def expect(self, patterns, fault, samples=None, **fields):
        case, arrays, operands = layer(**fields)
        result = judged(case, fault(*operands), arrays, samples)
        self.assertFalse(result.ok)
        self.assertLen(result.causes, len(patterns), str(result))
        for cause, pattern in zip(result.causes, patterns, strict=True):
            self.assertRegex(str(cause), f"^{pattern}")
        return result

    @parameterized.product(name=list(ANY_DTYPE), dtype=["float32", "float16"])
    @harness.sampled(4)
    def test_in_any_dtype(self, name, dtype):
        self.expect([name], ANY_DTYPE[name], dtype=dtype)

    @parameterized.parameters(True, False)
    def test_tf32(self, rounds):
        self.expect(
            ["TF32 operands: .*" + ("set allow_tf32" if rounds else "toward zero")],
            lambda x, w, b: kernel(masked(x, 13, rounds), masked(w, 13, rounds)) + b,
        )

    def test_truncation_is_found_though_it_is_within_the_bound(self):
        result = self.expect(
            ["truncation: the result"],
            lambda x, w, b: masked(kernel(x, w) + b, 16),
            dtype="bfloat16",
        )
        self.assertTrue((result.errors() <= result.stated.bound).all())

    def test_a_truncated_sum(self):
        self.expect(
            ["truncation: the sum"], lambda x, w, b: masked(kernel(x, w), 13) + b, numerics=HALF_SUM
        )

    @parameterized.parameters(half, np.positive)
    def test_a_bias_added_too_early(self, then):
        self.expect(
            ["bias added before a rounding"],
            lambda x, w, b: then(kernel(x, w) + b),
            numerics=HALF_SUM,
        )

    def test_a_half_accumulator_in_an_unknown_order(self):
        self.expect(
            ["half-precision accumulator: every sum is a float16 value"],
            lambda x, w, b: kernel(x, w, accumulator="float16", seed=1) + b,
        )

    def test_two_faults_at_once(self):
        self.expect(
            ["flipped kernel", "TF32"],
            lambda x, w, b: kernel(masked(x, 13), masked(w[:, :, ::-1], 13)) + b,
        )

    def test_in_a_sample_and_in_a_portable_mode(self):
        name = "batch and channel swapped: .*cnhw"
        self.expect([name], ANY_DTYPE[name], samples=5, numerics={"accumulate": "exact"})

    @parameterized.parameters(
        ("wrong layout: the last two axes of b are", lambda a, b, c: a @ b.reshape(9, 20).T + c),
        ("TF32 operands", lambda a, b, c: masked(a, 13) @ masked(b, 13) + c),
        ("beta missing", lambda a, b, c: a @ b),
        (
            "unwritten tail tile: the last 3 of 11 i values",
            lambda a, b, c: filled(a @ b + c, np.s_[8:]),
        ),
        (
            "half-precision accumulator: .*every 4 terms",
            lambda a, b, c: (
                c
                + sum(
                    (a[:, k : k + 4].astype(float) @ b[k : k + 4]).astype("float16")
                    for k in range(0, 20, 4)
                )
            ),
        ),
    )
    def test_contractions(self, pattern, fault):
        case = harness.contraction("ik,kj->ij", [11, 20], [20, 9], beta=1)
        arrays = case.make_arrays("normal")
        self.assertTrue(judged(case, arrays["a"] @ arrays["b"] + arrays["c"], arrays).ok)
        self.assertRegex(str(judged(case, fault(**arrays), arrays)), f"Cause: {pattern}")


class NoFalseDiagnosisTest(parameterized.TestCase):
    @parameterized.parameters("float32", "float16", "bfloat16")
    @harness.exhaustive
    def test_right_outputs_pass_and_noise_has_no_cause(self, dtype):
        rng = np.random.default_rng(0)
        shapes = [{}, {"size": [1, 2], "batch": 1, "out_channels": 2}, {"in_channels": 1}]
        for seed, (shape, numerics) in enumerate(zip(shapes, [{}, {}, HALF_SUM], strict=True)):
            case, arrays, (x, w, b) = layer(dtype=dtype, numerics=numerics, seed=seed, **shape)
            sums = kernel(x, w, seed=seed)
            y = (half(sums) if numerics else sums) + b
            self.assertStartsWith(str(judged(case, y, arrays)), "PASS")
            for size in (1e-5, 3e-4, 3e-3, 10):
                result = judged(case, y + size * rng.standard_normal(y.shape), arrays)
                self.assertEmpty(result.causes, (shape, numerics, size))
            self.assertFalse(result.ok)

    @parameterized.parameters(
        (np.s_[1], r"only in batch item 1 \(of 3\)\."),
        (np.s_[:, 7:], r"only in the last 3 of 10 channels\."),
        (np.s_[:, :, [0, 5]], r"only at borders.*; only in rows 0, 5 \(of 6\)\."),
        (np.s_[:, 1::2], r"only in channels that leave 1 when divided by 2\."),
        (np.s_[:], r"in no one part of the output\."),
    )
    @harness.sampled(2)
    def test_otherwise_it_says_where(self, where, phrase):
        case, arrays, (x, w, b) = layer()
        y = kernel(x, w) + b
        y[where] += 1 + np.random.default_rng(0).random(y[where].shape)
        self.assertRegex(str(judged(case, y, arrays)), f"explains it.\nThe errors lie {phrase}")

    @harness.exhaustive
    def test_a_narrow_output_is_no_sign_of_a_narrow_accumulator(self):
        case, _, (x, w, _) = layer(dtype="bfloat16", numerics={"rounding": "stochastic"})
        y = kernel(x, w) + 1e-3 * np.random.default_rng(0).standard_normal(case.spec().out_shape)
        self.assertEmpty(judged(case.changed(bias=False), y, {"x": x, "w": w}).causes)

    def test_inputs_of_zeros_are_no_pass(self):
        case, arrays, (x, w, _) = layer()
        result = judged(case, 0 * kernel(x, w), {name: 0 * each for name, each in arrays.items()})
        self.assertIn("because the right result is all zeros", str(result))
        self.assertFalse(result.ok)


class ExpectedTest(harness.TestCase):
    @parameterized.parameters(
        (harness.case(size=[5, 4], groups=2, padding=1, dtype="bfloat16", numerics=HALF_SUM),),
        (harness.contraction("ik,kj->ij", [6, 9], [9, 7], alpha=0.3, every=2),),
        (harness.case(TransposedProblem, size=[9], stride=2, bias=True),),
    )
    @harness.sampled(2)
    def test_large_problems_get_the_oracles_exact_bits(self, case):
        problem, chosen = case.with_arrays(case.make_arrays("cancelling")), case.rows.sample(5)
        by_oracle = problem.exact_result(chosen)
        self.enter_context(mock.patch.object(base, "_FEW_PRODUCTS", 0))
        self.enter_context(mock.patch.object(conv, "_PATCH_ELEMENTS", 300))
        self.assert_bitwise(problem.exact_result(chosen), by_oracle)


class BoundTest(parameterized.TestCase):
    """The layer of docs/validation.md, whose table these counts are."""

    def test_what_it_catches_that_the_accumulation_count_does_not(self):
        fields = {"in_channels": 96, "out_channels": 96, "padding": 1, "dtype": "float16"}
        arrays = harness.case(size=[4, 4, 4], **fields).make_arrays("normal")
        x, w = arrays.values()
        expected, bound = oracle.conv(x, w, padding=1), error_bound(x, w, padding=1)
        dropped, without = expected.copy(), filled(w, np.s_[1, 1, 2])
        dropped[0, 0, 0, 0] = oracle.conv(x, without, padding=1, positions=[[0, 0, 0, 0]])
        padded = np.pad(x, [(0, 0), *[(1, 1)] * 3, (0, 0)])
        in_half = np.zeros_like(expected)
        for c, d, h, v in np.ndindex(96, 3, 3, 3):
            in_half += padded[:, d : d + 4, h : h + 4, v : v + 4, c, None] * w[d, h, v, c]
        counts = {}
        for name, y in {"tap": dropped, "half": in_half, "zeros": 0 * expected}.items():
            reports = [ValidationReport() for _ in range(3)]
            reports[0].check(name, y, expected, rtol=0, atol=bound)
            reports[1].check_by_accumulations(name, y, expected, 2592)
            reports[2].check_by_accumulations(name, y, expected, 2592, accumulator="float32")
            counts[name] = [sum(e.wrong_elements for e in each.errors) for each in reports]
        self.assertEqual(
            counts, {"tap": [94, 0, 94], "half": [637, 0, 3241], "zeros": [6109, 0, 6132]}
        )

    def test_it_is_zero_where_the_bits_are_defined(self):
        a, exact = harness.normal((3, 3)), Numerics(accumulate="exact")
        self.assertFalse(contraction_error_bound("ik,kj", a, a, numerics=exact).any())
        self.assertTrue(contraction_error_bound("ik,kj", a, a).all())
        self.assertFalse(error_bound(a[None], a[None], numerics=exact).any())
        self.assertFalse(error_bound(a[None], a[None], numerics=exact, activation="silu").any())
        wide = np.float64(a[None])
        self.assertTrue(error_bound(wide, wide, numerics=exact, activation="silu").all())


if __name__ == "__main__":
    absltest.main()
