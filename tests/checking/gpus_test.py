"""`verify`, told a GPU and not told, on outputs of the oracle's tensor cores."""

import shlex

import commands
import harness
import numpy as np
from absl.testing import absltest, parameterized

from jaxconv import Numerics, SumOrder
from jaxconv.spec.accumulate.tensor_cores import UNITS
from jaxconv.testing import oracle, verify

FP8 = "float8_e4m3fn"
ROWS = [
    (unit.gpus[0], "float32" if unit.operands == ("tf32",) else unit.operands[0], unit.accumulator)
    for unit in UNITS
]
DATA = {"normal": np.positive, "positive": np.abs, "post-ReLU": lambda x: np.maximum(x, 0)}


def gemm(dtype, terms, data="normal"):
    a, b = harness.normal((24, terms)), harness.normal((terms, 32), scale=0.25)
    return DATA[data](a).astype(dtype), (np.abs(b) if data == "positive" else b).astype(dtype)


def layer(dtype):
    return harness.normal((1, 6, 6, 96), dtype), harness.normal((3, 3, 96, 16), dtype, scale=0.25)


def computed(x, w, gpu, out_dtype="float32", **fields):
    numerics = Numerics(accumulate=gpu, out_dtype=out_dtype, **fields)
    if x.ndim == 2:
        return oracle.contract("ik,kj->ij", x, w, numerics=numerics)
    return oracle.conv(x, w, numerics=numerics)


class ToldTest(harness.TestCase):
    @parameterized.parameters(ROWS)
    @harness.sampled(5)
    def test_right_outputs_pass_and_a_dropped_block_fails(self, gpu, dtype, accumulator):
        told = {"gpu": gpu, "accumulator": accumulator}
        for data in DATA:
            for terms in (32, 512, 4096):
                a, b = gemm(dtype, terms, data)
                verdict = verify(a, b, computed(a, b, gpu, accumulator=accumulator), **told)
                self.assertIsNone(verdict.failed_test, (data, terms))
                self.assertTrue(verdict.ok or accumulator == "float16", (data, terms))
        a, b = gemm(dtype, 1024)
        short = computed(a[:, :-32], b[:-32], gpu, accumulator=accumulator)
        self.assertEqual(verify(a, b, short, **told).cause, "dropped tail")

    def test_an_output_is_held_to_that_units_error(self):
        a, b = gemm("float16", 16384, "positive")
        y = computed(a, b, "v100")
        self.assertTrue(verify(a, b, y, gpu="v100").ok)
        self.assertFalse(verify(a, b, y, gpu="h100").ok)
        a, b = gemm(FP8, 512)
        self.assertFalse(verify(a, b, computed(a, b, "h100"), gpu="b200").ok)

    def test_sums_in_float32_pass_too(self):
        for dtype in ("float32", "bfloat16", FP8):
            a, b = gemm(dtype, 512)
            y = (np.float32(a)[:, :, None] * np.float32(b)).cumsum(axis=1)[:, -1]
            self.assertTrue(verify(a, b, y, gpu="h100").ok)

    @parameterized.parameters(
        (layer, "bfloat16", "h100", {}),
        (layer, "float16", "a100", {"order": SumOrder(16, "inside", 2, True)}),
        (layer, "float32", "a100", {"order": SumOrder(1, "inside")}),
        (layer, FP8, "h100", {"order": SumOrder(promote_every=128), "out_dtype": "bfloat16"}),
        (lambda dtype: gemm(dtype, 1100), "bfloat16", "b200", {"order": SumOrder(64, split_k=4)}),
        (lambda dtype: gemm(dtype, 1000), "float8_e5m2", "h100", {"operands": "float16"}),
    )
    @harness.sampled(2)
    def test_the_unit_and_the_order_are_found(self, make, dtype, gpu, fields):
        x, w = make(dtype)
        verdict = verify(x, w, computed(x, w, gpu, **fields), gpu=gpu)
        self.assertTrue(verdict.ok, verdict)
        found = verdict.match
        wanted = gpu, fields.get("order", SumOrder()), fields.get("operands")
        self.assertEqual((found.gpu, found.order, found.operands), wanted)

    def test_a_backward_kernel(self):
        (x, w), dy = layer(FP8), harness.normal((1, 4, 4, 16), "float8_e5m2")
        numerics = Numerics(FP8, "h100", cotangents="float8_e5m2")
        dx = oracle.conv_gradients(np.float32(dy), np.float32(x), w, numerics=numerics)["x"]
        verdict = verify(None, w, dx, dy=dy, gradient="x", gpu="h100", operands=FP8)
        self.assertEqual((verdict.ok, verdict.match.unit.kept_bits), (True, 13))

    def test_the_cotangents_format_chooses_a_backward_kernels_unit(self):
        (x, w), dy = layer("float32"), harness.normal((1, 4, 4, 16))
        formats = {"operands": FP8, "cotangents": "float8_e5m2"}
        dw = oracle.conv_gradients(dy, x, w, numerics=Numerics(accumulate="ada", **formats))["w"]
        self.assertTrue(verify(x, None, dw, dy=dy, gradient="w", gpu="ada", **formats).ok)
        with self.assertRaisesRegex(ValueError, "'v100' take no float32"):
            verify(x, None, dw, dy=dy, gradient="w", gpu="v100", operands="float16")

    def test_a_fault_that_the_gpu_could_not_have(self):
        a, b = gemm("float32", 64)
        verdict = verify(a, b, a @ b, gpu="v100", operands="float16")
        self.assertEqual(verdict.cause, "rounding missing")

    def test_no_match_is_claimed_without_evidence(self):
        a, b = gemm("bfloat16", 256)
        self.assertIn(
            "No bitwise match", str(verify(a, b, np.float32(a) @ np.float32(b), gpu="a100"))
        )
        verdict = verify(a, b, computed(a, b, "h100", "bfloat16"), gpu="h100")
        self.assertIsNone(verdict.match)
        self.assertIn("No order was looked for", str(verdict))

    def test_one_wrong_element_is_not_another_order(self):
        """Without a split, a GEMM's sums are the same for any K tile."""
        a, b = gemm("float16", 256)
        y = computed(a, b, "h100")
        y[3, 5] += 1
        verdict = verify(a, b, y, accumulate="h100", order={"channel_block": 64})
        self.assertEqual(verdict.failed_test, "bits")
        self.assertNotEqual(verdict.cause, "another order")

    def test_refusals(self):
        a, b = gemm(FP8, 32)
        y = computed(a, b, "h100")
        for options, message in (
            ({"gpu": "a100"}, "'a100' take no float8_e4m3fn"),
            ({"gpu": "h200"}, "gpu='h200'"),
            ({"gpu": "h100", "accumulate": "exact"}, "gpu='h100', but these sums have one"),
        ):
            with self.assertRaisesRegex(ValueError, message):
                verify(a, b, y, **options)


class UntoldTest(harness.TestCase):
    @parameterized.parameters(
        ("h100", "float32", None),
        ("ada", "bfloat16", None),
        ("h100", "float32", SumOrder(promote_every=128)),
        ("h100", "float32", SumOrder(7)),  # No search tries this one.
    )
    @harness.sampled(2)
    def test_fp8_accumulation_is_named(self, gpu, out_dtype, order):
        x, w = layer(FP8)
        verdict = verify(x, w, computed(x, w, gpu, out_dtype, order=order))
        self.assertEqual(verdict.cause, "13-bit fp8 accumulation")
        self.assertIn(f"set gpu={gpu}", str(verdict))

    @harness.exhaustive
    def test_other_errors_of_that_size_are_not(self):
        a, b = gemm(FP8, 512)
        exact = computed(a, b, "b200")
        noisy = exact * np.float32(1 + harness.normal(exact.shape) * 2**-12)
        self.assertIsNone(verify(a, b, noisy).cause)
        self.assertEqual(verify(a, b, np.float32(np.float16(exact))).cause, "extra rounding")


class CommandTest(commands.InFolder):
    def test_the_flags_of_a_match_check_every_bit(self):
        x, w = layer("float16")
        y = computed(x, w, "a100", order=SumOrder(16, "outside", 2))
        np.savez("dump.npz", x=x, w=w, y=y)
        status, printed = self.run_cli("verify", "--dumps=dump.npz", "--gpu=a100")
        self.assertEqual(status, 0, printed)
        self.assertRegex(printed, "unit of a100 and ada.*blocks of 8.*taps outside it; split-K 2")
        flags = printed.split("every bit, pass ")[1].split(" in place of")[0]
        self.assertEqual(shlex.split(flags)[:3], ["--accumulate", "a100", "--order"])
        self.expect(0, "have the defined bits", f"verify --dumps=dump.npz {flags}")
        self.expect(1, "another order: .*split-K 2", "verify --dumps=dump.npz --accumulate=a100")

    @harness.exhaustive
    def test_generate(self):
        problem = f"generate --size=12 --kernel=3 --in_channels=64 --out_channels=16 --dtype={FP8}"
        for name, flags in (
            ("told", "--gpu=h100 --accumulator=float16"),
            ("bits", "--accumulate=h100 --order={split_k=2}"),
        ):
            self.expect(0, "", f"{problem} {flags} --out={name}")
            self.expect(0, "PASS", f"verify {name} --y={name}/expected.bin")


if __name__ == "__main__":
    absltest.main()
