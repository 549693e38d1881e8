"""`sweep` and `verify` give one verdict, on every kind of problem."""

import fractions
import itertools
import pathlib
import sys

import commands
import harness
import numpy as np
from absl.testing import absltest, parameterized

import jaxconv
from jaxconv.check import building, exactness, user_function
from jaxconv.check.judge import Judge
from jaxconv.testing import oracle

KERNELS = """
import numpy as np

def right(subscripts, a, b):
    return a @ b

def half_the_terms(subscripts, a, b):
    return a[:, ::2] @ b[::2]

def last_term_dropped(subscripts, a, b):
    return a[:, :-1] @ b[:-1]

def truncated_operands(subscripts, a, b):
    return right(subscripts, *((each.view("u4") >> 13 << 13).view("f4") for each in (a, b)))
"""
SIZES = "size = [5, 6]\nin_channels = 4\nout_channels = 6\nkernel = [2, 3]\n"


class OneVerdictTest(commands.InFolder):
    @parameterized.parameters(
        ("right", "dyadic", 2**17, 0),
        ("right", "normal", 2**13, 0),
        ("half_the_terms", "dyadic", 2**17, 1),
        ("last_term_dropped", "dyadic", 2**13, 1),
        ("truncated_operands", "normal", 2**13, 1),
    )
    def test_on_faults_that_are_within_the_bound(self, kernel, pattern, terms, status):
        pathlib.Path("kernels.py").write_text(KERNELS)
        self.addCleanup(sys.modules.pop, "kernels", None)
        self.addCleanup(user_function.load.cache_clear)
        config = self.write(
            f"[[contraction]]\nsubscripts = 'ik,kj'\na_shape = [8, {terms}]\n"
            f"b_shape = [{terms}, 8]\npatterns = ['{pattern}']"
        )
        self.expect(status, "", f"sweep {config} --implementations kernels:{kernel}")
        self.expect(0, "", f"generate {config} --out made --format npy --pattern {pattern}")
        a, b, expected, bound = (np.load(f"made/{n}.npy") for n in ("a", "b", "expected", "bound"))
        np.save("y", y := user_function.load(f"kernels:{kernel}")("ik,kj", a, b))
        self.expect(status, "FAIL" if status else "PASS", "verify made --y y.npy")
        self.assertEqual(bound.any(), pattern == "normal")
        self.assertTrue(
            (abs(y - expected) <= jaxconv.testing.contraction_error_bound("ik,kj", a, b)).all()
        )

    @parameterized.parameters(
        f"[[case]]\n{SIZES}norm = true\nactivation = 'silu'\ndtype = 'bfloat16'",
        f"[[conv_transpose]]\n{SIZES}stride = 2\nbias = true\nlayout = 'channels_first'",
        f"[[causal_conv]]\n{SIZES}chunks = [2, 3]\nresidual = true",
        f"[[causal_conv_transpose]]\n{SIZES}stride = 2\ndilation = 2\nhistory = true",
        "[[rms_norm]]\nsize = [3, 4]\nchannels = 6\nlayout = 'channels_first'",
    )
    @harness.sampled(2)
    def test_every_kind_is_generated_and_verified(self, text):
        self.round_trip(text)

    def round_trip(self, text):
        self.expect(0, "", f"generate {self.write(text)} --out made --format npy")
        self.expect(0, "PASS", "verify made --y made/expected.npy --plot errors.png")
        y = np.load("made/expected.npy")
        np.save("y", np.roll(y, 1))
        self.expect(1, "FAIL", "verify made --y y.npy")


class ExactnessTest(harness.TestCase):
    def test_a_sum_that_is_called_exact_is_exact_in_every_order(self):
        rng, answers = np.random.default_rng(0), set()
        for _ in range(300):
            a, b = np.ldexp(
                rng.integers(-7, 8, (2, 4)), rng.integers(0, rng.integers(1, 6), (2, 4))
            )
            answers.add(is_exact := exactness.is_exact("float16", (4, [a, b / 64])))
            for order in itertools.permutations(a * b / 64) if is_exact else ():
                total = np.cumsum(order, dtype="float16")[-1]
                self.assertEqual(
                    fractions.Fraction(float(total)), sum(map(fractions.Fraction, order))
                )
        self.assertEqual(answers, {True, False})

    @parameterized.parameters(
        (2**20, [0.25, -1], True),
        (2**20 + 1, [0.25, -1], False),
        (3, [0, 0], True),
        (3, [1, np.inf], False),
        (3, [1, np.nan], False),
        (3, [2.0**-70], False),  # The products are subnormal, so hardware may flush them.
        (3, [2.0**70], False),
    )
    def test_limits(self, terms, values, expected):
        self.assertEqual(exactness.is_exact("float32", (terms, [values, values])), expected)

    def test_a_kernel_may_start_its_sums_from_a_bias_that_rounds(self):
        x, w = harness.dyadic((1, 40, 8), "float32"), harness.dyadic((1, 8, 9), "float32")
        y = bias = harness.normal((9,))
        for channel in range(8):
            y = y + x[..., channel, None] * w[0, channel]
        self.assertTrue((y != oracle.conv(x, w, bias)).any())
        problem, y = building.from_arrays({"x": x, "w": w, "bias": bias, "y": y})
        self.assertTrue(Judge(problem).verdict(y).ok)
        self.assertFalse(Judge(problem).verdict(y, is_builtin=True).ok)

    def test_the_bound_covers_small_terms_that_are_added_to_a_large_bias(self):
        x, w = np.full((1, 1, 500), 1e-4, "float32"), np.full((1, 500, 1), 3.3e-3, "float32")
        y = np.cumsum(np.append(bias := np.float32([1]), x[0, 0] * w[0, :, 0]), dtype="float32")
        self.assertGreater(abs(y[-1] - oracle.conv(x, w, bias)), 50 * 2.0**-23)
        jaxconv.testing.assert_verified(x, w, y[-1].reshape(1, 1, 1), bias)

    def test_only_jaxconv_is_held_to_the_bits_of_a_nan(self):
        x, w = np.float32([[[1], [np.nan]]]), np.ones((1, 1, 1), "float32")
        arrays = {"x": x, "w": w, "y": np.float32([[[1], [-np.nan]]])}
        problem, y = building.from_arrays(arrays, numerics=jaxconv.Numerics(accumulate="exact"))
        self.assertTrue(Judge(problem).verdict(y).ok)
        self.assertFalse(Judge(problem).verdict(y, is_builtin=True).ok)


class OracleActivationTest(parameterized.TestCase):
    @parameterized.parameters(
        ("silu", [-1 / (1 + np.e), 2 / (1 + np.e**-2)], [0.0723295, 1.0907842]),
        ("relu", [0, 2], [0, 1]),
        (("leaky_relu", 0.5), [-0.5, 2], [0.5, 1]),
        (None, [-1, 2], [1, 1]),
    )
    def test_it_takes_what_conv_does(self, activation, values, slopes):
        np.testing.assert_allclose(oracle.activate([-1, 2], activation, "float32"), values)
        np.testing.assert_allclose(oracle.activation_slope([-1, 2], activation), slopes, 1e-6)

    def test_an_unknown_name_raises(self):
        with self.assertRaisesRegex(ValueError, "activation='mish' is unknown"):
            oracle.activate([1], "mish", "float32")
        with self.assertRaisesRegex(ValueError, "activation='mish' is unknown"):
            oracle.activation_slope([1], "mish")


if __name__ == "__main__":
    absltest.main()
