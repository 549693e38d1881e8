"""`verify`, `generate`, sweeps and benchdnn's problems, with scales and zero points."""

import dataclasses
import pathlib

import commands
import harness
import numpy as np
from absl.testing import absltest, parameterized

from jaxconv import Quantized
from jaxconv.sweep import config
from jaxconv.testing import error_bound, oracle, verify

X = oracle.quantize(np.abs(harness.normal((2, 14, 64))) - 0.3, "uint8")
W = oracle.quantize(
    harness.normal((3, 64, 8), seed=1) * np.linspace(0.03, 0.2, 8, dtype="f"), "int8", axis=-1
)
BIAS, REQUANTIZE = harness.normal((8,), seed=2), ("uint8", np.float32(0.03), 120)
SIZES = np.float32(2) ** (np.arange(6 * 4).reshape(6, 4) % 5).repeat(32, 1)
A = oracle.quantize(harness.normal((6, 128)) * SIZES, "mxfp4")
B = oracle.quantize((harness.normal((6, 128), seed=1) * SIZES[::-1]).T, "mxfp8", axis=0)


def other_kernel(x=X, w=W, bias=BIAS, zero=None, y=REQUANTIZE):
    """A kernel in NumPy that rounds as oneDNN does, and not as jaxconv states."""
    padded = np.pad(
        x.values,
        [(0, 0), (1, 1), (0, 0)],
        constant_values=x.zero_point.item() if zero is None else zero,
    )
    steps = np.int32(padded) - x.zero_point
    sums = sum(steps[:, tap : tap + 14] @ np.int32(w.values[tap]) for tap in range(3))
    real = np.float32(sums) * x.scale * w.scale + bias
    if y is None:
        return real
    values = np.rint(real * (1 / np.float32(y[1])) + np.float32(y[2])).clip(0, 255)
    return Quantized(np.uint8(values), *REQUANTIZE[1:])


def changed(q, **leaves):
    return dataclasses.replace(q, **leaves)


class VerifyTest(harness.TestCase):
    @parameterized.parameters(None, [REQUANTIZE])
    def test_a_kernel_that_rounds_elsewhere_passes(self, y):
        self.assertTrue(verdict := verify(X, W, other_kernel(y=y), BIAS, padding=1), verdict)

    def test_one_wrong_step_fails(self):
        y = other_kernel()
        y.values[1, 5, 3] += 1
        verdict = verify(X, W, y, BIAS, padding=1)
        self.assertEqual((verdict.ok, verdict.wrong.sum()), (False, 1))
        self.assertLess(error_bound(X, W, BIAS, padding=1, requantize=REQUANTIZE).mean(), 0.01)

    @harness.cross(
        [
            {"cause": "wrong zero in the padding", "zero": 0},
            {"cause": "scale missing", "w": changed(W, scale=np.float32(1))},
            {"cause": "scale misplaced", "w": changed(W, scale=W.scale.flat[0])},
            {"cause": "scale misplaced", "w": changed(W, scale=np.roll(W.scale, 1))},
            {"cause": "zero point missing", "x": changed(X, zero_point=0 * X.zero_point)},
            {"cause": "bias missing", "bias": 0},
            {"cause": "flipped kernel", "w": changed(W, values=W.values[::-1])},
        ],
        y=[None, REQUANTIZE],
    )
    @harness.sampled(2)
    def test_a_planted_fault_is_named(self, cause, **fault):
        verdict = verify(X, W, other_kernel(**fault), BIAS, padding=1)
        self.assertEqual((verdict.ok, verdict.cause), (False, cause), verdict)

    def test_a_bias_added_before_the_scales_is_named(self):
        y = other_kernel(bias=BIAS * X.scale * W.scale, y=None)
        self.assertEqual(verify(X, W, y, BIAS, padding=1).cause, "scale misplaced")

    @parameterized.parameters(
        (("uint8", 1 / 0.03, 120), "scale misplaced"), (("uint8", 0.03, 0), "zero point missing")
    )
    def test_a_fault_in_requantising_is_named(self, y, cause):
        self.assertEqual(verify(X, W, other_kernel(y=y), BIAS, padding=1).cause, cause)

    @parameterized.parameters(
        (A.scale, None),
        (A.scale.T.reshape(A.scale.shape), "scale misplaced"),
        (A.scale[:, [0, 0, 0, 0]], "scale misplaced"),
        (np.ones_like(A.scale), "scale missing"),
    )
    def test_block_scales_in_a_gemm(self, scale, cause):
        y = oracle.dequantize(changed(A, scale=scale)) @ oracle.dequantize(B)
        verdict = verify(A, B, y)
        self.assertEqual((verdict.ok, verdict.cause), (cause is None, cause), verdict)

    def test_scaled_fp8_on_a_declared_gpu(self):
        a, b = (oracle.quantize(oracle.dequantize(each), "fp8") for each in (A, B))
        sums = oracle.tensor_core_dot(
            a.values[:, None], b.values.T[None], np.zeros((6, 6), "f"), "h100"
        )
        y = sums * (a.scale * b.scale)
        self.assertFalse(verify(a, b, y))
        self.assertTrue(verdict := verify(a, b, y, gpu="h100"), verdict)

    def test_parts_can_be_passed_by_name(self):
        parts = {
            "x_scale": X.scale.item(),
            "x_zero_point": X.zero_point.item(),
            "w_scale": W.scale.ravel(),
        }
        parts |= {"y_scale": 0.03, "y_zero_point": 120}
        self.assertTrue(verify(X.values, W.values, other_kernel().values, BIAS, padding=1, **parts))


INT8 = "--dt=u8:s8:u8 --attr-scales=src:common:0.25+wei:per_oc+dst:common:2"
INT8 += " --attr-zero-points=src:common:3+dst:common:1 mb2_ic6oc5_iw9kw3pw1"
LOG = (
    "onednn_verbose,v1,primitive,exec,cpu,convolution,brg_conv_fwd:avx512_core_vnni,forward_inference,"
    "src:u8:a:blocked:acdb::f0 wei:s8:a:blocked:AcdB16a4b::f8:zpm3 bia:f32:a:blocked:a::f0 "
    "dst:u8:a:blocked:acdb::f0,attr-scratchpad:user attr-scales:src0:0:f32+dst:0:f32+wei:1:f32 "
    "attr-zero-points:src0:0:s32+dst:0:s32,alg:convolution_direct,"
    "mb1_ic8oc16_ih6oh6kh3sh1dh0ph1_iw6ow6kw3sw1dw0pw1,0.05"
)


class CommandsTest(commands.InFolder):
    @parameterized.parameters(
        (INT8, {"x_scale": (1, 1, 1), "w_scale": (5, 1, 1), "y_zero_point": (1, 1, 1)}),
        ("--dt=s8:s8:f32 --attr-scales=wei:per_oc g2ic4oc6iw5kw3", {"w_scale": (6, 1, 1)}),
        ("--deconv --dt=u8:s8:s8 --attr-scales=wei:per_oc ic4oc6iw5kw3", {"w_scale": (1, 6, 1)}),
        (
            "--dir=FWD_I --dt=u8:s8:s32 --attr-zero-points=src:per_dim_1 ic4oc6iw5kw3",
            {"x_zero_point": (1, 4, 1)},
        ),
        ("--dt=u8:s8:u8 --attr-post-ops=sum+relu ic16oc6iw5kw3", {"residual": (2, 6, 3)}),
        (
            "--matmul --dt=u8:s8:s8 --bia-dt=f32 --attr-post-ops=relu "
            "--attr-scales=wei:per_oc 5x8:8x9",
            {"b_scale": (1, 9)},
        ),
        (
            "--matmul --dt=bf16:u4:bf16 --attr-scales=wei:per_ocic:bf16:4x1 --wtag=ba "
            "--attr-zero-points=wei:per_ocic:u4:4x1 5x8:8x3",
            {"b_scale": (3, 2), "b_zero_point": (3, 2)},
        ),
        (
            "--matmul --dt=f4_e2m1:f4_e2m1:f32 "
            "--attr-scales=src:per_tensor:e8m0:1x32+wei:per_tensor:e8m0:32x1 4x64:64x3",
            {"a_scale": (4, 2), "b_scale": (2, 3)},
        ),
        (LOG, {"x_zero_point": (1, 1, 1, 1), "w_scale": (16, 1, 1, 1), "y_scale": (1, 1, 1, 1)}),
    )
    @harness.sampled(3)
    def test_benchdnn_problems_are_read_and_run(self, text, shapes):
        (problem,) = config.load(text if text is LOG else f"benchdnn {text}")
        self.assertContainsSubset(
            shapes.items(), {k: v.shape for k, v in problem.shapes().items()}.items()
        )
        self.check(dataclasses.replace(problem, patterns=["normal"]))
        rows = np.arange(problem.rows.count)
        y = problem.with_arrays(problem.make_arrays("normal")).oracle(rows).result()
        self.assertGreater(len(np.unique(y)), min(y.size // 4, 8), "The data saturates.")

    def test_an_operand_with_no_scale_fills_its_type(self):
        (problem,) = config.load(
            "benchdnn --dir=FWD_I --dt=u8:s8:s32 --attr-zero-points=src:common:3 ic8oc8iw5kw3"
        )
        self.assertGreater(problem.make_arrays("normal")["w"].std(), 16)

    def test_stated_values_are_used(self):
        arrays = config.load(f"benchdnn {INT8}")[0].make_arrays("normal")
        names = ("x_scale", "y_scale", "x_zero_point", "y_zero_point")
        self.assertEqual([arrays[name].item() for name in names], [0.25, 2, 3, 1])

    @parameterized.parameters(
        ("--dt=f32 --attr-scales=src:common:2", "with --dt=f32"),
        ("--dt=u8:s8:u8 --attr-scales=wei:per_moon", "wei:per_moon"),
        ("--dt=u8:s8:u8 --attr-zero-points=src:common:-1", "-1, which uint8 cannot hold"),
        ("--dt=u8:s8:u8 --attr-scales=src:common:0", "scale=0"),
    )
    def test_what_cannot_be_read_is_named(self, options, message):
        self.expect(2, message, f"sweep 'benchdnn {options} ic4oc4iw5kw3'")

    @parameterized.product(
        problem=[
            f"'benchdnn {INT8}'",
            "--subscripts ik,kj->ij --a_shape 4,40 --b_shape 40,5 --quantization nvfp4 "
            "--weight_quantization mxfp6 --out_quantization int4",
        ],
        format=["raw", "npy", "safetensors"],
    )
    @harness.sampled(3)
    def test_generated_files_verify(self, problem, format):
        self.expect(0, "problem: ", f"generate {problem} --out problem --format {format}")
        (expected,) = pathlib.Path("problem").glob("expected.*")
        self.expect(0, "PASS", f"verify problem --y {expected}")

    def test_a_swept_function_gets_each_part_by_name(self):
        pathlib.Path("scaled_kernel.py").write_text(
            "import numpy as np\n"
            "def run(x, w, *, x_scale, x_zero_point, w_scale, **options):\n"
            "    sums = (np.int32(x) - np.int32(x_zero_point)) @ np.int32(w[0])\n"
            "    return np.float32(sums) * (x_scale * w_scale)\n"
        )
        self.write(
            "version = 1\n[[case]]\nsize = [9]\nkernel = 1\nin_channels = 8\nout_channels = 4\n"
            "quantization = 'uint8'\nweight_quantization = 'int8'\n"
        )
        self.expect(0, "1 pass", "sweep config.toml --implementations scaled_kernel:run")

    def test_files_alone_state_the_problem(self):
        arrays = {"x": X.values, "x_scale": X.scale.ravel(), "x_zero_point": np.int32(X.zero_point)}
        arrays |= {"w": W.values, "w_scale": W.scale.ravel(), "bias": BIAS}
        np.savez("layer.npz", **arrays, y=other_kernel(y=None, zero=0))
        self.expect(1, "wrong zero in the padding", "verify --dumps layer.npz --padding 1")

    def test_packed_nibbles_are_refused(self):
        np.savez("layer.npz", a=np.full((2, 32), 0x77, np.uint8), a_scale=np.ones((2, 1), "f"))
        np.savez("other.npz", b=np.ones((32, 2), "f"), y=np.ones((2, 2), "f"))
        flags = "--b other.npz --y other.npz --subscripts ik,kj->ij --quantization mxfp4"
        self.expect(2, "one value in each byte", f"verify --dumps layer.npz {flags}")


if __name__ == "__main__":
    absltest.main()
