"""`testing.verify` fails wrong long sums, passes right ones, and knows when it cannot tell."""

import functools
import types

import harness
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxconv
from benchmarks.verdicts import cases, false_alarms, faults, sums, tensor_cores
from jaxconv.check.judge import Judge
from jaxconv.oracle import winograd
from jaxconv.testing import assert_verified, contraction_error_bound, oracle, verify

BF16 = "bfloat16"


def wide(array):
    return array.astype("float32")


@functools.lru_cache(maxsize=1)
def gemm(terms, dtype=BF16, size=16):
    a, b = harness.normal((size, terms)), harness.normal((terms, size), seed=1) / terms**0.5
    return a.astype(dtype), b.astype(dtype)


@functools.lru_cache(maxsize=1)
def layer(size, channels, dtype, outputs=16):
    """Returns x and w of a layer with 3 taps on each axis, and its two factors in float32."""
    kernel = (3,) * len(size)
    x = harness.normal((1, *size, channels), dtype)
    w = harness.normal((*kernel, channels, outputs), seed=1) / (3 ** len(size) * channels) ** 0.5
    w = w.astype(dtype)
    return x, w, wide(oracle.im2col(x, kernel, padding=1)), wide(w).reshape(-1, outputs)


def split_k(patches, filters, parts, dtype):
    pairs = zip(np.split(patches, parts, -1), np.split(filters, parts), strict=True)
    return sum(wide((a @ b).astype(dtype)) for a, b in pairs)


class TestCase(parameterized.TestCase):
    def expect(self, verdict, test, cause=None, text=""):
        self.assertEqual((verdict.failed_test, verdict.cause), (test, cause), str(verdict))
        self.assertEqual((verdict.ok, bool(verdict)), (test is None,) * 2, str(verdict))
        self.assertRegex(str(verdict), text or "^")


class LongSumsTest(TestCase):
    @parameterized.parameters(16384, 65536)
    def test_a_dropped_tail_is_named(self, terms):
        a, b = gemm(terms)
        right = (np.float64(a) @ np.float64(b)).astype("float32").astype(BF16)
        self.expect(verify(a, b, right), None, text="100.0% equal")
        y = (wide(a)[:, :-32] @ wide(b)[:-32]).astype(BF16)
        self.assertTrue(
            (abs(wide(y) - wide(a) @ wide(b)) < contraction_error_bound("ik,kj", a, b)).all()
        )
        self.expect(verify(a, b, y), "element", "dropped tail", f"last 32 of {terms:,} terms")

    def test_noise(self):
        a, b = gemm(401408, size=4)
        self.expect(verify(a, b, harness.normal((4, 4), BF16, seed=2)), "element")

    def test_float32(self):
        x, w, patches, filters = layer((3, 3, 3), 512, "float32")
        check = functools.partial(verify, x, w, padding=1)
        self.expect(check(patches @ filters), None)
        self.expect(check(patches[..., :-1] @ filters[:-1]), "element", "dropped tail", "last 1 of")
        self.expect(check(split_k(patches, filters, 4, BF16)), "whole", "narrow split-K sums")

    def test_tf32_operands(self):
        x, w, patches, filters = layer((4, 4), 512, "float32")
        y = wide(oracle.round_to(patches, "tf32")) @ wide(oracle.round_to(filters, "tf32"))
        self.assertEqual(verify(x, w, y, padding=1).cause, "TF32 operands")
        for each in (y, patches @ filters):
            self.expect(verify(x, w, each, padding=1, allow_tf32=True), None)
        self.assertFalse(
            verify(x, w, split_k(patches, filters, 4, BF16), padding=1, allow_tf32=True)
        )

    @parameterized.parameters(np.s_[2100:2101], np.s_[:576])
    def test_terms_lost_by_one_bfloat16_element_have_no_cause_or_place(self, lost):
        x, w, patches, filters = layer((8, 8), 512, BF16, 32)
        y, missing = patches @ filters, patches[..., lost] @ filters[lost]
        at = np.unravel_index(np.argsort(abs(missing).ravel())[-400], y.shape)
        y[at] -= missing[at]
        verdict = verify(x, w, y.astype(BF16), padding=1)
        self.assertEqual((verdict.ok, verdict.cause, verdict.wrong.sum()), (False, None, 1))
        self.assertNotIn("only", str(verdict))

    @parameterized.parameters(BF16, "float16")
    def test_a_half_precision_workspace_fails_unless_it_is_declared(self, dtype):
        x, w, patches, filters = layer((8, 8), 512, BF16, 32)
        y = split_k(patches, filters, 8, dtype).astype(BF16)
        self.assertIn(f"8 partial sums are stored in {dtype}", str(verify(x, w, y, padding=1)))
        self.expect(verify(x, w, y, padding=1, workspace_dtype=dtype), None)
        y = split_k(patches[..., :-128], filters[:-128], 8, dtype).astype(BF16)
        self.assertEqual(verify(x, w, y, padding=1, workspace_dtype=dtype).cause, "dropped tail")

    def test_atomic_additions_in_half_precision(self):
        a, b = gemm(8192, "float16", 48)
        parts = zip(np.split(wide(a), 64, 1), np.split(wide(b), 64), strict=True)
        y = sum((left @ right).astype("float16") for left, right in parts)
        self.assertIn("64 partial sums are added in float16", str(verify(a, b, y)))
        self.assertFalse(verify(a, b, y, workspace_dtype="float16"))
        self.expect(verify(a, b, y, workspace_dtype="float16", atomic_adds=64), None)

    def test_errors_too_small_for_any_one_element_fail_the_whole_output(self):
        a, b = gemm(256, "float32", 64)
        noise = harness.normal((64, 64), seed=2)
        self.expect(verify(a, b, a @ b + 5e-7 * noise), None)
        self.expect(verify(a, b, a @ b + 2e-6 * np.sign(noise)), "whole", text="against at most")

    def test_truncation_is_allowed_only_where_the_output_shows_it(self):
        a, b = gemm(4608, "float32")
        errors = (y := sums.multiply("truncating", a, b, None)) - a @ b
        self.expect(verify(a, b, y), None, text="Sums that truncate")
        a, b = gemm(4608, "float32", 64)
        self.assertFalse(
            verify(a, b, a @ b + np.random.default_rng(0).choice(errors.ravel(), (64, 64)))
        )

    def test_a_subnormal_operand_counts_as_the_least_normal_one(self):
        a, b = np.float16([[2**-24, 2**-24]]), np.float16([[1], [2**-6 * (2 - 2**-10)]])
        self.expect(verify(a, b, y := sums.multiply("V100", a, b, None)), None)
        self.assertNotEqual(y, wide(a) @ wide(b))
        numerics = jaxconv.Numerics(out_dtype="float32")
        bound = contraction_error_bound("ik,kj", a, b, numerics=numerics)
        self.assertLessEqual(abs(y - wide(a) @ wide(b)), bound)


class PlacesTest(TestCase):
    """Nearly all of a small 3-D layer is at a border."""

    def test_no_fault_is_placed_at_the_borders_by_chance(self):
        x, w, patches, filters = layer((3, 4, 4), 8, "float32", 8)
        lost, swapped = patches @ filters, (patches @ filters).reshape(6, 8, 8)[[1, 0, 2, 3, 4, 5]]
        lost[0, 0, 1, 2, 3] -= patches[0, 0, 1, 2, 108:] @ filters[108:, 3]
        tail = patches[..., :192] @ filters[:192]
        for y, cause in ((lost, None), (swapped, "swapped tiles"), (tail, "dropped tail")):
            verdict = verify(x, w, y.reshape(lost.shape), padding=1)
            self.expect(verdict, "bound", cause)
            self.assertNotIn("borders", str(verdict))

    def test_a_value_that_no_sum_could_give_is_not_blamed_on_the_sums(self):
        x, w, *_ = layer((12, 12), 16, "float32")
        residual = harness.normal((1, 12, 12, 16), seed=2)
        y = oracle.conv(x, w, padding=1, activation="relu") + residual
        verdict = verify(x, w, y, padding=1, residual=residual, activation="relu")
        self.assertEqual((verdict.ok, verdict.cause), (False, None), str(verdict))

    def test_equal_terms_fit_any_run_and_so_name_none(self):
        a, b = np.full((16, 100), 0.3, "float32"), np.full((100, 16), 0.7, "float32")
        self.expect(verify(a, b, a[:, 8:] @ b[8:]), "bound")


class DeclarationsTest(TestCase):
    def by_winograd(self, x, w, points, dtype):
        a, g, b = map(wide, winograd.transforms(points))
        padded, size = np.pad(wide(x), [(0, 0), (1, 1), (1, 1), (0, 0)]), len(a)
        tiles = np.lib.stride_tricks.sliding_window_view(padded, (size + 2,) * 2, (1, 2))
        v = wide((b @ tiles[:, ::size, ::size] @ b.T).astype(dtype))
        u = wide(np.einsum("pi,ijco,qj->pqco", g, wide(w), g).astype(dtype))
        y = a @ np.einsum("nhwcpq,pqco->nhwopq", v, u) @ a.T
        return y.transpose(0, 1, 4, 2, 5, 3).reshape(*x.shape[:3], -1).astype(dtype)

    @parameterized.parameters(
        (1, (0, 1, -1, 2, -2), "float32"),
        (3, (0, 1, -1, 2, -2), "float32"),
        (8, (0, 1, -1), "float16"),
    )
    @harness.sampled(2)
    def test_winograd(self, channels, points, dtype):
        x, w, *_ = layer((8, 8), channels, dtype, 8)
        y = self.by_winograd(x, w, points, dtype)
        self.assertIn("declare it", str(verify(x, w, y, padding=1)))
        options = {"accumulate": "winograd", "workspace_dtype": dtype if channels == 8 else None}
        self.expect(verify(x, w, y, padding=1, **options), None)
        self.assertFalse(verify(x, w, y * y.dtype.type(1.25), padding=1, **options))

    def test_fft(self):
        x, w = harness.normal((1, 200, 2)), harness.normal((9, 2, 3), seed=1)
        x[:, 50:150] = 0
        spectra = np.einsum("nfc,fco->nfo", np.fft.rfft(x, 256, 1), np.fft.rfft(w[::-1], 256, 0))
        y = wide(np.fft.irfft(spectra, 256, 1)[:, 8:200])
        self.assertFalse(verify(x, w, y))
        self.expect(verify(x, w, y, fft=True), None)
        self.assertEqual(verify(x, w[::-1], y, fft=True).cause, "flipped kernel")

    def test_tanh_gelu_and_a_tolerance(self):
        x, w, patches, filters = layer((20,), 8, "float32")
        z = patches @ filters
        y = wide(z * (1 + np.tanh((2 / np.pi) ** 0.5 * (z + 0.044715 * z**3))) / 2)
        check = functools.partial(verify, x, w, y, padding=1)
        self.expect(check(activation="gelu_tanh"), None)
        self.expect(check(activation="gelu"), "bound", "wrong activation", "'gelu_tanh'")
        self.expect(check(activation="gelu", atol=1e-3), None, text="stated tolerance")
        self.expect(check(activation="gelu", rtol=1e-4), "tolerance", "wrong activation")

    @parameterized.parameters(
        ({"atomic_adds": 4}, "set workspace_dtype too"),
        ({"rtol": -1}, "rtol=-1; pass a finite number"),
        ({"workspace_dtype": "int8"}, "workspace_dtype='int8'"),
        ({"fft": True, "accumulate": "exact"}, "fft=True, but these sums have one right value"),
        ({"strides": 2}, "strides= does not apply to a convolution; did you mean stride="),
        ({"dy": np.ones((1, 20, 16), "f")}, "has no dy; pass gradient="),
        ({"gradient": "bias"}, "gradient='bias' is unknown|needs dy|has shape"),
        ({"padding": 0}, r"shape is \(1, 20, 16\), but the problem's is \(1, 18, 16\)"),
    )
    def test_bad_options(self, options, message):
        x, w, patches, filters = layer((20,), 8, "float32")
        with self.assertRaisesRegex(ValueError, message):
            verify(x, w, patches @ filters, **{"padding": 1} | options)


class InconclusiveTest(TestCase):
    def expect_blind(self, verdict, why):
        self.assertEqual(
            (verdict.ok, verdict.is_conclusive, verdict.failed_test), (False, False, None)
        )
        self.assertRegex(str(verdict), f"^INCONCLUSIVE: no test could have seen an error.*{why}")

    def test_a_pass_that_any_kernel_would_get(self):
        a, b = gemm(64)
        y, bias = (wide(a) @ wide(b)).astype(BF16), np.full(16, 2.0**20, BF16)
        self.expect_blind(verify(0 * a, b, 0 * y), "all zeros")
        self.expect_blind(verify(a, b, y + bias, bias), "lost in their rounding errors or in the")
        self.expect_blind(verify(a, b, y, atol=100), "within the tolerance too")
        with self.assertRaisesRegex(AssertionError, "INCONCLUSIVE"):
            assert_verified(a, b, y, atol=100)
        self.expect(verify(a, b, y, bias), "bound", "bias missing")


class ExactDataTest(parameterized.TestCase):
    @parameterized.product(
        terms=[1, 27, 4608, 400_000], dtype=["float32", "float16", BF16, "float8_e4m3fn"]
    )
    def test_its_sums_are_exact_in_any_order_and_every_term_counts(self, terms, dtype):
        case = harness.contraction("ik,kj->ij", [2, terms], [terms, 2], dtype=dtype, bias=True)
        a, b, bias = map(wide, (arrays := case.make_arrays("exact_sums")).values())
        self.assertFalse(Judge(case.with_arrays(arrays)).bound().any())
        products = a[0] * b[:, 0]
        self.assertTrue(products.all())
        worst_order = np.cumsum(np.append(bias[0], np.sort(products)), dtype="float32")[-1]
        self.assertEqual(worst_order, products.sum(dtype="float64") + bias[0])

    @parameterized.parameters(("float32", "tf32"), ("float16", BF16), (BF16, "float8_e4m3fn"))
    def test_a_narrower_format_cannot_hold_either_operand(self, dtype, narrower):
        case = harness.case(size=[4], in_channels=20_000, groups=2, out_channels=8, dtype=dtype)
        for array in case.make_arrays("exact_sums").values():
            self.assertTrue((oracle.round_to(array, narrower) != array).any())

    @parameterized.parameters(("dyadic", 2**22), ("exact_sums", 2**24 + 2**22))
    @harness.exhaustive
    def test_any_length(self, pattern, terms):
        case = harness.contraction("k,k", [terms], [terms], dtype=BF16)
        self.assertFalse(Judge(case.with_arrays(case.make_arrays(pattern))).bound().any())


class ArraysTest(TestCase):
    def tensor(self, array):
        """Returns what jaxconv uses of a PyTorch tensor, whose narrow types refuse NumPy."""
        tensor = types.SimpleNamespace(dtype=f"torch.{array.dtype}", ndim=array.ndim)
        tensor.detach = tensor.cpu = lambda: tensor
        tensor.float = lambda: types.SimpleNamespace(numpy=lambda: wide(array))
        return tensor

    @parameterized.parameters("numpy", "jax", "torch")
    def test_an_fp8_gemm_with_a_bias_and_a_bfloat16_result(self, kind):
        a, b = gemm(64, "float8_e4m3fn")
        b, bias = b.astype("float8_e5m2"), harness.normal((16,), BF16)
        convert = {"numpy": np.asarray, "jax": jnp.asarray, "torch": self.tensor}[kind]

        def arrays(added):
            y = np.maximum(wide(a) @ wide(b) + added, 0).astype(BF16)
            return map(convert, (a, b, y, bias))

        assert_verified(*arrays(wide(bias)), activation="relu")
        assert_verified(*arrays(wide(bias)[:, None]), activation="relu", bias_index="i")
        with self.assertRaisesRegex(AssertionError, r"(?s)FAIL.*bias shifted.*bias\[c \+ 1\]"):
            assert_verified(*arrays(np.roll(wide(bias), -1)), activation="relu")

    def test_it_takes_the_options_of_conv(self):
        x, w, *_ = layer((20,), 8, BF16)
        numerics = jaxconv.Numerics(accumulate="exact", rounding="stochastic")
        options = {"numerics": numerics, "key": jax.random.key(5), "activation": None}
        self.expect(verify(x, w, oracle.conv(x, w, **options), **options), None)
        options = {"norm": jaxconv.Norm(harness.normal((16,)), eps=0.1), "stride": (2,)}
        self.expect(verify(x, w, oracle.conv(x, w, **options), **options), None)


class BenchmarkTest(parameterized.TestCase):
    """A few of the outputs of `benchmarks.verdicts`."""

    @parameterized.parameters(*faults.FAULTS)
    @harness.sampled(4)
    def test_each_fault_is_caught_and_never_misnamed(self, name):
        options = {"patterns": ["exact_sums"], "lengths": [576], "dtypes": ["float32"]}
        right, planted = faults.measure(faults=[name], **options)
        self.assertTrue(right.ok)
        self.assertEqual((planted.caught, planted.wrongly_named), (planted.changed, False))
        is_nameable = planted.changed and planted.true_causes and name not in self.TOO_LOCAL
        self.assertEqual(planted.named, bool(is_nameable))

    TOO_LOCAL = ("one_product_dropped", "one_atomic_lost", "splits_overlap")

    @parameterized.parameters(*sums.SUMS, *tensor_cores.GPUS)
    @harness.sampled(2)
    def test_right_sums_pass(self, method):
        for case in [each for each in cases.make_cases(method) if 100 < each.terms < 2000][:3]:
            self.assertTrue(false_alarms.judge(case).ok, str(case))


if __name__ == "__main__":
    absltest.main()
