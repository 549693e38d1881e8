"""`quantize`, `Quantized` and the narrow formats, against gfloat, ml_dtypes and the oracle."""

import dataclasses
import importlib.util
import os
import typing
import unittest

import harness
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from absl.testing import absltest, parameterized

import jaxconv
from jaxconv import Numerics, Quantized, Recipe, quantize
from jaxconv.spec.quantization.recipes import RECIPES, RecipeName
from jaxconv.testing import oracle

KEY = np.array([5, 7], np.uint32)
E8M0 = "float8_e8m0fnu"
NARROW = ("float8_e4m3", "float8_e3m4", E8M0, "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn")
needs_gfloat = unittest.skipUnless(
    importlib.util.find_spec("gfloat") or os.environ.get("CI"), "needs gfloat, from the test extra"
)


def every_code(dtype):
    info = (ml_dtypes.iinfo if "int" in dtype else ml_dtypes.finfo)(dtype)
    return np.arange(2**info.bits, dtype=np.uint8).view(dtype)


def every_bfloat16_and_neighbours():
    """Holds every value and midpoint of each narrow format, and the float32 on either side."""
    codes = np.arange(2**16, dtype=np.uint32) << 16
    return np.concatenate([codes, codes + 1, codes - 1]).view(np.float32)


def awkward_rows(seed=0):
    """Rows of 40: normal data at many sizes, then zeros, subnormals, huge values, inf and NaN."""
    rows = harness.normal((24, 40), seed=seed) * np.float32(2.0) ** np.arange(-60, 60, 5)[:, None]
    rows = rows.astype(np.float32)
    rows[0], rows[1], rows[2] = 0, rows[12] * np.float32(2**-140), np.abs(rows[13])
    rows[3] = np.sign(rows[12]) * np.float32(3e38)
    rows[4, 3], rows[5, 39], rows[6, :32] = np.inf, np.nan, -0.0
    return rows


class TestCase(harness.TestCase):
    def assert_same(self, actual, expected):
        self.assertEqual(jax.tree.structure(actual), jax.tree.structure(expected))
        for own, other in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
            self.assertEqual(own.dtype, other.dtype)
            self.assert_values(own, other)


@harness.sampled(6)
class FormatsTest(TestCase):
    @parameterized.parameters(*NARROW)
    def test_rounding_agrees_with_ml_dtypes(self, name):
        x = every_bfloat16_and_neighbours()
        if name == E8M0:  # ml_dtypes sends every subnormal float32 above 2**-127 up.
            x = x[~((x > 2.0**-127) & (x < 2.0**-126))]
        with np.errstate(all="ignore"):
            expected = np.where(np.isnan(x), np.nan, x.astype(name).astype(np.float32))
            self.assert_values(oracle.round_to(x, name), expected)
        for backend in harness.backends("xla"):
            with backend:
                self.assert_values(jaxconv.round_to(x, name), expected)

    @parameterized.product(name=[*NARROW, "int8", "uint4"], source=["float32", "float64"])
    def test_every_mode_agrees_with_the_oracle(self, name, source):
        with np.errstate(all="ignore"):
            x = every_bfloat16_and_neighbours().astype(source)
        noise = np.asarray(jax.random.bits(KEY, x.shape, np.uint32))
        modes = [(m, s) for m in ("nearest", "toward_zero", "stochastic") for s in (False, True)]

        @jax.jit
        def in_every_mode(x):
            return [jaxconv.round_to(x, name, rounding=m, saturate=s, key=KEY) for m, s in modes]

        with jax.enable_x64(source == "float64"):
            results = in_every_mode(x)
        for mode, actual in zip(modes, results, strict=True):
            self.assert_values(actual, oracle.round_to(x, name, *mode, noise))

    @parameterized.parameters(*NARROW, "int4", "uint4", "uint8")
    def test_every_code_is_read_and_stored(self, dtype):
        x, is_integer = every_code(dtype).reshape(1, -1, 1), "int" in dtype
        one, exact = (
            np.ones((1, 1, 1), "int8" if is_integer else "float32"),
            Numerics(None, "exact"),
        )
        real = oracle.round_to(x, None).astype("int32" if is_integer else "float32")
        self.assert_values(jaxconv.conv(x, one, numerics=exact), real)
        if is_integer:
            return
        self.assert_values(jaxconv.round_to(x, dtype), real)
        stored = dataclasses.replace(exact, out_dtype=dtype)
        for y in (
            jaxconv.conv(real, one, numerics=stored),
            jaxconv.im2col(real, 1, out_dtype=dtype),
        ):
            self.assertEqual(y.dtype, dtype)
            self.assert_values(y, real)

    @harness.cross(
        [{"dtype": name} for name in NARROW]
        + [{"numerics": {"operands": name, "out_dtype": name}} for name in NARROW]
        + [{"dtype": "uint8", "weight_dtype": "int4"}, {"dtype": "uint4", "weight_dtype": "uint8"}],
        implementation=[name for name in ("xla", "cpu") if name in harness.ALL],
    )
    @harness.sampled(6)
    def test_a_layer(self, implementation, **fields):
        is_unsigned = E8M0 in str(fields)
        problem = harness.case(
            size=[7], padding=1, patterns=["ones" if is_unsigned else "dyadic"], **fields
        )
        if problem.explain(implementation).implementation:
            self.check(problem, implementation)
        else:
            self.assertIn("the kernels take", problem.why_unsupported(implementation))

    @harness.each_implementation
    def test_byte_sums_do_not_saturate(self, implementation):
        x, w = np.full((1, 2, 64), 255, np.uint8), np.full((1, 64, 16), -128, np.int8)
        if implementation != "pallas":
            y = jaxconv.conv(x, w, implementation=implementation)
            self.assertEqual(np.unique(y).tolist(), [255 * -128 * 64])
        self.assertEqual(jaxconv.contract("k,k", x[0, 0], w[0, :, 0]), 255 * -128 * 64)


class QuantizeTest(TestCase):
    @parameterized.parameters("mxfp8", "mxfp8_e5m2", "mxfp6", "mxfp6_e3m2", "mxfp4")
    @needs_gfloat
    @harness.sampled(4)
    def test_mx_agrees_with_gfloat(self, name):
        """Every scale, and under one scale every bfloat16 of the top 20 binades."""
        import gfloat
        from gfloat import formats

        suffix = RECIPES[name].format.split("_")[1].removesuffix("fn")
        info = getattr(formats, f"format_info_{name.split('_')[0]}_{suffix}")
        tops = np.ldexp(harness.normal((276, 32)).clip(-1.9, 1.9), np.arange(-149, 127)[:, None])
        sizes = (np.arange(108 << 7, 128 << 7, dtype=np.uint32) << 16).view(np.float32)
        under_one = np.resize(np.concatenate([sizes, -sizes]), (166, 31))
        x = np.float32([*tops, *np.pad(under_one, [(0, 0), (1, 0)], constant_values=1), [0] * 32])
        blocks = np.float64(x)
        expected = [gfloat.quantize_block(info, row, gfloat.compute_scale_amax) for row in blocks]
        scales = [gfloat.compute_scale_amax(info.etype.emax, row) for row in blocks]
        for backend in harness.backends("xla"):
            with backend:
                q = quantize(x, name)
                self.assert_values(q.scale.ravel(), scales)
                self.assert_values(q.dequantize(), expected)

    @parameterized.parameters(
        *((name, {}) for name in RECIPES),
        ("nvfp4", {"rounding": "stochastic", "key": KEY, "axis": 0}),
        ("int8", {"axis": 0, "zero_point": True, "rounding": "toward_zero"}),
        ("uint4", {"block_size": 7, "rounding": "stochastic", "key": KEY}),
        ("float8_e3m4", {"block_size": 16, "axis": (0, 1)}),
        ("float8_e5m2", {"scale": 0.3, "saturate": False}),
        ("float4_e2m1fn", {"scale": np.linspace(0.1, 9, 24, dtype="float16"), "axis": 0}),
        ("uint8", {"scale": 0.02, "zero_point": 3}),
        (Recipe("int4", 32, scale_format="float16"), {}),
        (Recipe("int8", 32, scale_format=E8M0), {}),
        (Recipe("uint8", 8, scale_format="float8_e4m3fn"), {}),
    )
    @harness.sampled(8)
    def test_agrees_with_the_oracle(self, format, options):
        rows = awkward_rows()
        for x in (rows, np.resize(rows[12], rows.shape), rows.astype("bfloat16")):
            expected = oracle.quantize(x, format, **options)
            for backend in harness.backends("xla"):
                with backend:
                    self.assert_same(q := quantize(x, format, **options), expected)
                    self.assert_values(q.dequantize(), oracle.dequantize(expected))

    def test_a_transposed_constant_keeps_its_order(self):
        x = harness.normal((2, 3, 2))
        for f, a in (
            (lambda a: jaxconv.round_to(a, "bfloat16"), x),
            (lambda a: quantize(a, "mxfp8").values, x),
            (
                lambda a: jaxconv.causal_conv(a, np.ones((3, 2, 1), a.dtype))[1],
                x.astype("bfloat16"),
            ),
        ):
            self.assert_values(jax.jit(lambda f=f, a=a: jax.jit(lambda a: f(a.T))(a))(), f(a.T))

    def test_stated_results(self):
        q = quantize(np.float32([[0, 0], [1, np.inf], [np.nan, 2], [-254, 3]]), "int8", axis=0)
        self.assert_values(q.scale.ravel(), [1, np.nan, np.nan, 2])
        self.assert_values(q.values, [[0, 0], [0, 0], [0, 0], [-127, 2]])
        given = quantize(np.float32([np.inf, -np.inf, np.nan, 2.5]), "uint8", scale=1, zero_point=7)
        self.assert_values(given.values, [255, 0, 7, 9])
        self.assertEqual(quantize(np.float32([500]), "fp8").dequantize(), 500)

    def test_nvfp4_has_two_levels_of_scale(self):
        q = quantize(np.float32([2688 * 3] + [0] * 15 + [18, -9] + [1.5] * 14), "nvfp4")
        self.assert_values([q.tensor_scale[0], *q.scale.astype("float32")], [3, 448, 1])
        self.assert_values(q.values[15:19], [0, 6, -3, 0.5])

    def test_it_is_a_small_pytree_that_jit_vmap_and_export_keep(self):
        x = harness.normal((3, 64))
        q = quantize(x, "mxfp4")
        self.assertEqual([each.shape for each in jax.tree.leaves(q)], [(3, 64), (3, 2)])
        self.assert_same(jax.jit(lambda x: quantize(x, "mxfp4"))(x), q)
        by_row = jax.vmap(lambda row: quantize(row, "uint8"))(x)
        self.assert_same(by_row, quantize(x, "uint8", axis=0))
        exported = jax.export.export(jax.jit(Quantized.dequantize))(q)
        self.assert_bitwise(jax.export.deserialize(exported.serialize()).call(q), q.dequantize())

    @parameterized.parameters("int8", "mxfp4", "nvfp4")
    @harness.sampled(3)
    def test_the_gradient_is_straight_through(self, name):
        x, weights = harness.normal((2, 40), "bfloat16"), harness.normal((2, 40), seed=1)

        def loss(x):
            return (quantize(x, name).dequantize() * weights).sum()

        for gradient in (jax.grad(loss), jax.grad(jax.jit(loss)), jax.jit(jax.grad(loss))):
            self.assert_bitwise(gradient(x), weights.astype("bfloat16"))

    @parameterized.parameters(("int4", [0, 1, 1, 1, 0]), ("float4_e2m1fn", [0, 0, 1, 0, 0]))
    def test_the_gradient_can_be_zero_where_it_clips(self, name, expected):
        def total(x):
            return quantize(x, name, scale=0.5, zero_clipped_gradient=True).dequantize().sum()

        self.assert_values(jax.grad(total)(jnp.array([-4.3, -4.2, 3.2, 3.7, 3.8])), expected)

    def test_a_gradient_that_flattening_loses_is_reported(self):
        def total(x, through):
            return through(quantize(x, "int8")).dequantize().sum()

        with self.assertRaisesRegex(TypeError, "lost its straight-through gradient"):
            jax.grad(total)(jnp.ones(4), jax.jit(lambda q: q))
        self.assert_values(jax.grad(total)(jnp.ones(4), jax.lax.stop_gradient), np.zeros(4))

    def test_given_scales_have_gradients(self):
        values = np.int8([[1, 2], [3, 4]])
        total = jax.grad(lambda scale: Quantized(values, scale, 1).dequantize().sum())
        self.assert_values(total(jnp.ones(2)), [2, 4])

    def test_the_literal_type_lists_the_recipes(self):
        self.assertCountEqual(typing.get_args(RecipeName.__value__), RECIPES)


X, BYTES = np.ones((4, 6), np.float32), np.ones((4, 6), np.int8)


class ErrorsTest(parameterized.TestCase):
    @parameterized.parameters(
        (lambda: quantize(BYTES, "int8"), "x has dtype int8"),
        (lambda: quantize(X, "mxpf4"), "format='mxpf4' is unknown.*mean 'mxfp4'"),
        (lambda: quantize(X, "float16"), "format='float16' is unknown"),
        (lambda: quantize(X, "int8", axis=2), "axis=2, but x has 2 axes"),
        (lambda: quantize(X, "int8", block_size=0), "block_size=0 is too small"),
        (lambda: quantize(X, "int8", scale=0), "scale has 0.0; pass positive"),
        (lambda: quantize(X, "int8", scale=np.ones(4)), r"scale has shape \(1, 4\)"),
        (lambda: quantize(X, "int8", zero_point=3), "zero_point=3 comes without a scale"),
        (lambda: quantize(X, "int8", scale=1, zero_point=True), "zero_point has dtype bool"),
        (lambda: quantize(X, "uint4", scale=1, zero_point=16), "16, which uint4 cannot hold"),
        (lambda: quantize(X, "fp8", zero_point=True), "zero_point is for integers"),
        (lambda: quantize(X, "int8", rounding="stochastic"), "key=None"),
        (lambda: Quantized(X, 1.0), "values has dtype float32"),
        (lambda: Quantized(BYTES, np.ones((4, 4))), "block_size if the last block is short"),
        (lambda: Quantized(BYTES, np.ones((4, 1), "uint8")), "view\\('float8_e8m0fnu'\\)"),
        (lambda: Quantized(BYTES, 1.0, 0.5), "zero_point has dtype float64"),
        (lambda: Recipe("int8", 32, per_channel=True), "contradicts block_size=32"),
        (lambda: Numerics(operands={"block_size": 2}), "has no format"),
        (lambda: Numerics(round_sum="mxfp4"), "round_sum='mxfp4' is unknown"),
        (
            lambda: jax.jit(lambda x: jaxconv.im2col(x, 1))(X[None].astype("float6_e2m3fn")),
            "float6_e2m3fn, which XLA cannot read",
        ),
    )
    def test_bad_input_names_its_cause(self, call, message):
        with self.assertRaisesRegex((TypeError, ValueError), message):
            call()


if __name__ == "__main__":
    absltest.main()
