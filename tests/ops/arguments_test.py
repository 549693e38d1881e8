"""Bad input gets an error in the caller's terms, and `explain` says what would run."""

import harness
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxconv
from jaxconv import Norm, Numerics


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
        (KERNEL | INT8, NotImplementedError, "no int32"),
        ({"norm": "rms"}, TypeError, "norm='rms' is not a Norm"),
        ({"norm": Norm(ones(4))}, ValueError, r"gamma has shape \(4,\); pass shape \(6,\)"),
        ({"return_prenorm": True}, ValueError, "return_prenorm=True.*norm"),
        (INT8 | {"norm": Norm(ones(6))}, ValueError, "norm.*integer"),
        (
            KERNEL
            | {"w": ones(1, 1, 4, 2048), "norm": Norm(ones(2048)), "numerics": Numerics("float16")},
            NotImplementedError,
            "2048 channels.*pass the result to rms_norm",
        ),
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
        ({"segment_ids": ones(2, 8)}, TypeError, "segment_ids has dtype float32; pass integers"),
        ({"segment_ids": ones(2, 9, dtype="int32")}, ValueError, r"pass shape \(2, 8\)"),
        (
            {"segment_ids": ones(2, 8, dtype="int32"), "workspace_limit": 5000},
            ValueError,
            "workspace_limit=5000 is less than .* segment_ids",
        ),
        ({"history": ones(2, 1, 8, 4)}, ValueError, r"history has shape .*\(2, 2, 8, 4\)"),
        ({"history": ones(2, 2, 8, 4, dtype="float16")}, TypeError, "history has dtype float16"),
        ({"padding_mode": "reflect"}, ValueError, "'reflect' would start a stream from its future"),
        ({"padding": (1, 1, 1)}, ValueError, "3 entries.*after the first"),
        ({"history_length": 1}, ValueError, "history_length=1 .*pass 2 to 2"),
        ({"x": ones(2, 8, 4), "w": ones(3, 4, 6), "padding": 2}, ValueError, "x has none"),
        ({"x": ones(2, 8, 0, 4)}, ValueError, "size 0 on spatial axis 1"),
        ({"x": ones(2, 0, 8, 4), "padding_mode": "replicate"}, ValueError, "empty chunk.*skip"),
    )
    def test_causal_conv(self, changes, error, message):
        with self.assertRaisesRegex(error, message):
            jaxconv.causal_conv(**GOOD | changes)

    @parameterized.parameters(
        ({"history": ones(2, 2, 8, 4), "stride": 2}, r"history has shape .*\(2, 1, 8, 4\)"),
        ({"x": ones(2, 8, 4), "w": ones(3, 4, 6), "output_padding": 1}, "output_padding=1 is for"),
    )
    def test_causal_conv_transpose(self, changes, message):
        with self.assertRaisesRegex(ValueError, message):
            jaxconv.causal_conv_transpose(**GOOD | changes)

    def test_initial_history(self):
        with self.assertRaisesRegex(ValueError, "op='conv'"):
            jaxconv.initial_history(**GOOD, op="conv")
        with self.assertRaisesRegex(ValueError, "did you mean 'dilation'"):
            jaxconv.initial_history(**GOOD, dilations=2)
        with self.assertRaisesRegex(TypeError, "initial_history makes one"):
            jaxconv.initial_history(**GOOD, history=ones(2, 2, 8, 4))

    @parameterized.parameters(
        ({"output_padding": 1}, ValueError, "output_padding=1 on spatial axis 0 is not below"),
        (
            {"padding": (0, 5)},
            ValueError,
            "all 10 outputs on spatial axis 1; trim at least 1 fewer",
        ),
        ({"w": ones(3, 3, 6, 4)}, ValueError, "x has 4 channels, but w takes 6"),
        ({"layout": "channels_first"}, ValueError, r"x has 8 channels.*\(Cin, Cout/groups"),
        ({"w": jaxconv.PackedWeights(GOOD["w"])}, TypeError, "packed"),
        ({"residual": ones(2, 8, 8, 6)}, ValueError, r"pass shape \(2, 10, 10, 6\)"),
        ({"workspace_limit": 100}, ValueError, "workspace_limit=100 .*at least"),
    )
    def test_conv_transpose(self, changes, error, message):
        with self.assertRaisesRegex(error, message):
            jaxconv.conv_transpose(**GOOD | changes)

    @parameterized.parameters(
        ({"gamma": ones(1, 4)}, ValueError, r"gamma has shape \(1, 4\); pass shape \(4,\)"),
        ({"x": ones(4), "layout": "channels_first"}, ValueError, r"pass \(N, C, ...\)"),
        ({"x": ones(2, 4, dtype="int8")}, TypeError, "x has dtype int8"),
        ({"eps": -1}, ValueError, "eps=-1 is out of range"),
        ({"eps": float("nan")}, ValueError, "eps=nan"),
        ({"eps": ones(1)}, TypeError, "eps=.* is not a plain number"),
        ({"eps": 1e-30, "clamp": True}, ValueError, "eps=1e-30 would be lost in float32"),
        ({"clamp": 1e-12}, TypeError, "clamp=1e-12"),
        ({"out_dtype": "int32"}, ValueError, "out_dtype='int32'"),
        ({"out_dtype": "float64"}, ValueError, "enable_x64"),
        ({"implementation": "im2col"}, ValueError, "implementation='im2col'"),
        (KERNEL | {"out_dtype": "float8_e5m2"}, NotImplementedError, "float8_e5m2"),
        (KERNEL | {"x": ones(1, 9000), "gamma": ones(9000)}, NotImplementedError, "at most 8192"),
    )
    def test_rms_norm(self, changes, error, message):
        with self.assertRaisesRegex(error, message):
            jaxconv.rms_norm(**{"x": ones(2, 4), "gamma": ones(4)} | changes)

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
        self.assertCountEqual(explanation.why_not, ["reference", "im2col", "cpu", "pallas"])
        self.assertRegex(
            explanation.why_not["pallas"], "no tuning record from this hardware|Hopper"
        )
        self.assertEqual(explanation.flops, 2 * (2 * 6 * 6) * 36 * 6)
        self.assertIn("float32[2, 6, 6, 6]", str(explanation))

    def test_a_refusal_is_explained_and_not_raised(self):
        explanation = jaxconv.explain(**GOOD, implementation="pallas")
        self.assertIsNone(explanation.implementation)
        self.assertRegex(str(explanation), "refused(.|\n)*not pallas: .*float32")

    def test_the_method_follows_the_platform_being_lowered_for(self):
        shapes = harness.case(size=[4, 30, 30], in_channels=64, out_channels=64).shapes()
        traced = jax.jit(lambda arrays: jaxconv.conv(**arrays, implementation="xla")).trace(shapes)
        for platform, convolutions, method in (("cpu", 3, "2-D"), ("cuda", 1, "one convolution")):
            text = traced.lower(lowering_platforms=(platform,)).as_text()
            self.assertEqual(text.count("stablehlo.convolution"), convolutions)
            plan = jaxconv.explain(**shapes, platform=platform, implementation="xla").plan
            self.assertIn(method, plan.method)

    def test_unknown_options(self):
        with self.assertRaisesRegex(ValueError, "did you mean 'stride'"):
            jaxconv.explain(**GOOD, strides=2)


if __name__ == "__main__":
    absltest.main()
