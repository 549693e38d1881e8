"""Bad input gets an error in the caller's terms, and `explain` says what would run."""

import subprocess
import sys

import harness
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxconv
from jaxconv import Numerics


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


GOOD = {"x": ones(2, 8, 8, 4), "w": ones(3, 3, 4, 6)}
INT8 = {name: array.astype("int8") for name, array in GOOD.items()}
KERNEL = {"implementation": "pallas"}
STOCHASTIC = Numerics(rounding="stochastic")


class BadInputTest(harness.TestCase):
    @parameterized.parameters(
        ({"w": ones(3, 3, 5, 6)}, ValueError, "x has 4 channels, but w takes 5"),
        ({"w": ones(3, 4, 6)}, ValueError, "as many axes"),
        ({"w": ones(0, 3, 4, 6)}, ValueError, "at least one tap"),
        (
            {"w": ones(9, 3, 4, 6)},
            ValueError,
            "larger than the padded input on spatial axis 0.*Pad by 1",
        ),
        ({"w": ones(3, 3, 1, 6), "groups": 4}, ValueError, "groups=4 does not divide w's 6"),
        ({"w": None}, TypeError, "w is None"),
        ({"x": ones(8, 4)}, ValueError, r"x has shape \(8, 4\).*x\[None\]"),
        ({"x": ones(2, 0, 8, 4), "padding": 2}, ValueError, "size 0 on spatial axis 0"),
        ({"x": ones(2, 8, 8, 4, dtype="int32")}, TypeError, "x has dtype int32"),
        ({"x": "image.png"}, TypeError, "x is 'image.png'"),
        ({"bias": ones(1, 6)}, ValueError, r"bias has shape \(1, 6\); pass shape \(6,\)"),
        ({"residual": ones(2, 8, 8, 6)}, ValueError, r"residual .* pass shape \(2, 6, 6, 6\)"),
        ({"stride": 0}, ValueError, "stride=0 is too small"),
        ({"stride": 1.5}, TypeError, "stride=1.5 is not an integer"),
        ({"stride": True}, TypeError, "stride=True"),
        ({"stride": (1, 1, 1)}, ValueError, "3 entries, but the input is 2-D"),
        ({"dilation": (1, -1)}, ValueError, "dilation=-1"),
        ({"dilation": 4}, ValueError, "dilation=4 span 9"),
        ({"groups": 0}, ValueError, "groups=0"),
        ({"padding": "SAME"}, ValueError, "did you mean 'same'"),
        ({"padding": [(1, 2, 3), 0]}, TypeError, r"padding has the entry \(1, 2, 3\)"),
        ({"padding": -3}, ValueError, r"padding=\(-3, -3\)"),
        ({"padding_mode": "edge"}, ValueError, "padding_mode='edge'.*'replicate'"),
        ({"layout": "NHWC"}, ValueError, "layout='NHWC'.*'channels_last'"),
        ({"activation": "swish"}, ValueError, "activation='swish'.*'silu'"),
        ({"activation": jax.nn.relu}, TypeError, "activation=.* is not a name"),
        ({"activation": ("relu", 0.1)}, ValueError, r"\('leaky_relu', slope\)"),
        ({"implementation": "palas"}, ValueError, "did you mean 'pallas'"),
        ({"workspace_limit": -1}, ValueError, "workspace_limit=-1"),
        ({"workspace_limit": "1GB"}, TypeError, "workspace_limit='1GB'"),
        ({"numerics": "ggml_cudnn"}, TypeError, "Numerics.preset"),
        (
            {"numerics": Numerics(out_dtype="float64")},
            ValueError,
            "out_dtype='float64'.*enable_x64",
        ),
        ({"numerics": Numerics(out_dtype=jnp.int32)}, ValueError, "'int32' is an integer type"),
        ({"numerics": Numerics(accumulator="complex64")}, ValueError, "accumulator='complex64'"),
        ({"numerics": STOCHASTIC}, ValueError, "key=None; pass key=jax.random.key"),
        ({"numerics": STOCHASTIC, "key": 7}, TypeError, "key is 7; pass one Threefry key"),
        ({"w": INT8["w"]}, TypeError, "w has dtype int8"),
        ({"x": INT8["x"]}, TypeError, r"w has dtype float32.*w.astype\('int8'\)"),
        (INT8 | {"bias": ones(6)}, TypeError, "bias has dtype float32.*int32"),
        (INT8 | {"activation": "silu"}, ValueError, "activation='silu' has no integer form"),
        (
            INT8 | {"numerics": Numerics(out_dtype="float32")},
            ValueError,
            "out_dtype='float32' does not",
        ),
        (INT8 | {"numerics": Numerics(saturate=True)}, ValueError, "saturate=True does not"),
        (
            KERNEL | {"numerics": Numerics(accumulate="exact")},
            NotImplementedError,
            "accumulate='exact'",
        ),
        (
            KERNEL | {"numerics": STOCHASTIC, "key": ones(2, dtype="uint32")},
            NotImplementedError,
            "stochastic",
        ),
        (KERNEL | INT8, NotImplementedError, "no int8"),
        ({"norm": "rms"}, TypeError, "norm='rms' is not a Norm"),
        ({"implementation": "pallas"}, NotImplementedError, "not float32 by float32"),
        (
            {"w": ones(3, 3, 2, 6), "groups": 2, "implementation": "pallas"},
            NotImplementedError,
            "groups=2",
        ),
    )
    def test_conv(self, changes, error, message):
        with self.assertRaisesRegex(error, message):
            jaxconv.conv(**GOOD | changes)
        with self.assertRaisesRegex(error, message):
            jax.jit(lambda: jaxconv.conv(**GOOD | changes))()

    @parameterized.parameters(
        ({"operands": "fp16"}, ValueError, "operands='fp16'.*'float16'"),
        ({"operands": ("float16",) * 3}, ValueError, "3 entries"),
        ({"round_sum": 16}, TypeError, "round_sum=16"),
        ({"out_dtype": "tf32"}, ValueError, "out_dtype='tf32'"),
        ({"out_dtype": jnp.int8}, ValueError, "out_dtype='int8'"),
        ({"round_sum": jnp.int32}, ValueError, "round_sum='int32' is an integer type"),
        ({"accumulate": "precise"}, ValueError, "accumulate='precise'"),
        ({"accumulator": "float16"}, ValueError, "contradicts accumulate='fast'"),
        ({"round_result": "bfloat16", "out_dtype": "float16"}, ValueError, "does not fit"),
        ({"saturate": "yes"}, TypeError, "saturate='yes'"),
    )
    def test_numerics(self, fields, error, message):
        with self.assertRaisesRegex(error, message):
            Numerics(**fields)

    def test_numerics_that_contradict_the_inputs(self):
        half = {key: array.astype("float16") for key, array in GOOD.items()}
        with self.assertRaisesRegex(ValueError, "'bfloat16' does not fit in out_dtype='float16'"):
            jaxconv.conv(**half, numerics=Numerics(round_result="bfloat16"))
        with jax.enable_x64(), self.assertRaisesRegex(ValueError, "cannot hold float64 operands"):
            jaxconv.conv(
                GOOD["x"].astype(float), GOOD["w"], numerics=Numerics(accumulator="float32")
            )

    def test_pack_weights(self):
        with self.assertRaisesRegex(ValueError, "layout='ggml'.*'ggml_packed'"):
            jaxconv.pack_weights(GOOD["w"], layout="ggml")
        with self.assertRaisesRegex(ValueError, r"w has shape \(3, 3\)"):
            jaxconv.pack_weights(ones(3, 3))
        with self.assertRaisesRegex(TypeError, "already packed"):
            jaxconv.pack_weights(jaxconv.pack_weights(GOOD["w"]))
        with self.assertRaisesRegex(ValueError, "dtype='float16' rounds floats, but w is int8"):
            jaxconv.pack_weights(GOOD["w"].astype("int8"), dtype="float16")

    def test_numpy_spellings_are_accepted(self):
        y = jaxconv.conv(
            GOOD["x"].astype(">f4"), GOOD["w"], stride=np.array([2, 3]), groups=np.int64(1)
        )
        self.assert_values(y, np.full((2, 3, 2, 6), 36))


class ExplainTest(harness.TestCase):
    def test_the_default_is_xla_even_where_the_kernel_could_run(self):
        explanation = jaxconv.explain(**GOOD, numerics=Numerics("bfloat16"), platform="cuda")
        self.assertEqual(explanation.implementation, "xla")
        self.assertCountEqual(explanation.why_not, ["reference", "im2col", "pallas"])
        self.assertRegex(explanation.why_not["pallas"], "no record from real hardware|Hopper")
        self.assertEqual(explanation.flops, 2 * (2 * 6 * 6) * 36 * 6)
        self.assertIn("float32[2, 6, 6, 6]", str(explanation))

    def test_a_refusal_is_explained_and_not_raised(self):
        explanation = jaxconv.explain(**GOOD, implementation="pallas")
        self.assertIsNone(explanation.implementation)
        self.assertRegex(str(explanation), "refused(.|\n)*not pallas: .*float32")

    def test_the_method_follows_the_platform_being_lowered_for(self):
        shapes = harness.case(size=[4, 30, 30], in_channels=64, out_channels=64).shapes()
        traced = jax.jit(lambda arrays: jaxconv.conv(**arrays)).trace(shapes)
        for platform, convolutions, method in (("cpu", 3, "2-D"), ("cuda", 1, "one convolution")):
            text = traced.lower(lowering_platforms=(platform,)).as_text()
            self.assertEqual(text.count("stablehlo.convolution"), convolutions)
            self.assertIn(method, jaxconv.explain(**shapes, platform=platform).plan.method)

    def test_unknown_options(self):
        with self.assertRaisesRegex(ValueError, "did you mean 'stride'"):
            jaxconv.explain(**GOOD, strides=2)


class ImportTest(absltest.TestCase):
    def test_importing_starts_no_backend_and_loads_no_pallas(self):
        script = (
            "import sys, jaxconv, jax._src.xla_bridge as bridge;"
            "assert not bridge.backends_are_initialized();"
            "assert 'jax.experimental.pallas' not in sys.modules;"
            "jaxconv.testing.interpret_pallas"
        )
        done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
        self.assertEqual(done.returncode, 0, done.stderr)


if __name__ == "__main__":
    absltest.main()
