"""`round_to` against gfloat, and portable arithmetic against the processor's own."""

import dataclasses
import functools
import importlib.util
import os

import harness
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxconv
from jaxconv import Numerics
from jaxconv.check import data
from jaxconv.numerics import ieee
from jaxconv.spec.formats import FP8_DTYPES, HALF_DTYPES
from jaxconv.testing import oracle

FORMATS = (*HALF_DTYPES, *FP8_DTYPES, "tf32", "xf32")
MODES = [
    (mode, saturate)
    for mode in ("nearest", "toward_zero", "stochastic")
    for saturate in (False, True)
]
KEY = np.array([5, 7], np.uint32)


def every_value(name):
    """The non-negative finite values, in order."""
    if name in ("tf32", "xf32"):
        values = (np.arange(2**18, dtype=np.uint32) << 13).view(np.float32)
    else:
        width = 8 * np.dtype(name).itemsize
        values = np.arange(2 ** (width - 1), dtype=f"uint{width}").view(name)
    with np.errstate(invalid="ignore"):
        values = values.astype(np.float64)
    return values[np.isfinite(values)]


def awkward_values(name, source):
    """Each value and each midpoint, with their neighbours, and some far outside the range."""
    values = every_value(name)
    beyond = np.append(values[1:], 2 * values[-1] - values[-2])
    if len(values) > 2**16:  # Each 19-bit format has 255 binades alike; its ends are what differ.
        values, beyond = (np.concatenate([each[:4096], each[-4096:]]) for each in (values, beyond))
    wide = np.finfo(source)
    far = [*(values[1] / 3.0 ** np.arange(1, 30)), wide.smallest_subnormal, wide.max]
    with np.errstate(over="ignore"):
        points = np.concatenate([values, (values + beyond) / 2, beyond[-1:], far]).astype(source)
        points = np.concatenate(
            [points, np.nextafter(points, np.inf), np.nextafter(points, 0), [np.nan]]
        )
    return np.concatenate([points, -points]).astype(source)


def by_gfloat(name, x, mode, saturate, noise):
    import gfloat
    from gfloat import formats

    def fnuz(base):
        changes = {"bias": base.bias + 1, "has_nz": False, "num_high_nans": 0}
        return dataclasses.replace(base, domain=gfloat.Domain.Finite, **changes)

    def ieee_like(exponent, fraction):
        changes = {"k": 1 + exponent + fraction, "precision": 1 + fraction}
        changes |= {"bias": 2 ** (exponent - 1) - 1, "num_high_nans": 2**fraction - 1}
        return dataclasses.replace(formats.format_info_binary32, **changes)

    info = {
        "float16": formats.format_info_binary16,
        "bfloat16": formats.format_info_bfloat16,
        "float8_e4m3fn": formats.format_info_ocp_e4m3,
        "float8_e5m2": formats.format_info_ocp_e5m2,
        "float8_e4m3": ieee_like(4, 3),
        "float8_e3m4": ieee_like(3, 4),
        "float8_e4m3fnuz": fnuz(formats.format_info_ocp_e4m3),
        "float8_e5m2fnuz": fnuz(formats.format_info_ocp_e5m2),
    }.get(name, ieee_like(8, 10))
    modes = gfloat.RoundMode
    nearest = modes.TowardZero if name == "xf32" else modes.TiesToEven
    rule = {
        "nearest": nearest,
        "toward_zero": modes.TowardZero,
        "stochastic": modes.StochasticFastest,
    }[mode]
    with np.errstate(all="ignore"):
        rounded = gfloat.round_ndarray(
            info, x.astype(float), rule, saturate, noise.astype(np.int64), 32
        )
    # gfloat saturates inf in every format. The hardware that has fnuz formats makes it NaN.
    return np.where(np.isinf(x) & name.endswith("fnuz"), np.nan, rounded)


@harness.sampled(2)
class RoundToTest(harness.TestCase):
    @parameterized.product(name=FORMATS, source=["float32", "float64"])
    @harness.sampled(10)
    def test_agrees_with_gfloat(self, name, source):
        if not importlib.util.find_spec("gfloat") and not os.environ.get("CI"):
            self.skipTest("needs gfloat, from the test extra")
        x = awkward_values(name, source)
        noise = np.asarray(jax.random.bits(KEY, x.shape, np.uint32))

        @jax.jit
        def in_every_mode(x):
            return [jaxconv.round_to(x, name, rounding=m, saturate=s, key=KEY) for m, s in MODES]

        for device in harness.devices():
            with jax.default_device(device), jax.enable_x64(source == "float64"):
                results = in_every_mode(x)
            for (mode, saturate), actual in zip(MODES, results, strict=True):
                expected = oracle.store(by_gfloat(name, x, mode, saturate, noise), source)
                self.assert_bitwise(actual, expected)
                self.assert_bitwise(
                    oracle.store(oracle.round_to(x, name, mode, saturate, noise), source), expected
                )

    @parameterized.parameters(*HALF_DTYPES, *FP8_DTYPES)
    def test_every_code_of_a_narrow_array(self, dtype):
        width = 8 * np.dtype(dtype).itemsize
        x = np.arange(2**width, dtype=f"uint{width}").view(dtype)
        for name in (dtype, "float32", *["float8_e4m3fn"] * (width == 16)):
            self.assert_bitwise(
                jaxconv.round_to(x, name), oracle.store(oracle.round_to(x, name), dtype)
            )

    @parameterized.parameters(
        ("bfloat16", 1 + 2**-7 / 8, 2**-7),
        ("float16", -(2**-24) * 2.3, 2**-24),
        ("float8_e4m3fn", 2**-9 / 100, 2**-9),
        ("float8_e5m2fnuz", 7.9, 1),
    )
    def test_stochastic_rounding_is_unbiased(self, name, value, step):
        x = np.full(2**20, value, np.float32)
        y = np.asarray(
            jaxconv.round_to(x, name, rounding="stochastic", key=jax.random.key(1)), float
        )
        self.assertEqual(np.diff(np.unique(y)).tolist(), [step])
        share = abs(value) / step % 1
        self.assertLess(abs(y.mean() - x[0]), 4 * step * np.sqrt(share * (1 - share) / x.size))

    @parameterized.parameters(*FORMATS)
    def test_stochastic_rounding_leaves_representable_values_alone(self, name):
        x = every_value(name)[1:].astype(np.float32)
        x = np.resize(np.concatenate([x, -x]), 2**19)
        self.assert_bitwise(jaxconv.round_to(x, name, rounding="stochastic", key=KEY), x)

    def test_random_bits_follow_the_key_and_the_flat_index(self):
        rounded = functools.partial(jaxconv.round_to, format="bfloat16", rounding="stochastic")
        x, key = harness.normal((6, 50)), jax.random.key(3)
        y = np.asarray(rounded(x, key=key))
        self.assert_bitwise(rounded(x.ravel()[:77], key=jax.random.PRNGKey(3)), y.ravel()[:77])
        self.assertTrue((rounded(x, key=jax.random.key(4)) != y).any())
        keys = jax.random.split(key, 6)
        self.assert_bitwise(
            jax.vmap(lambda x, key: rounded(x, key=key))(x, keys)[4], rounded(x[4], key=keys[4])
        )

    def test_the_gradient_is_straight_through(self):
        def loss(x):
            return (
                jaxconv.round_to(x, "float8_e4m3fn", rounding="toward_zero", saturate=True) ** 2
            ).sum()

        x = jnp.array([1.1, 1000])
        self.assert_values(jax.grad(loss)(x), [2, 896])
        self.assert_values(jax.hessian(loss)(x), 2 * np.eye(2))

    def test_the_callers_casts_keep_their_roundings(self):
        def function(x):
            return jaxconv.round_to(x.astype("float16"), "tf32").astype("float32")

        self.assert_values(jax.jit(function)(jnp.float32(2049)), 2048)

    @parameterized.parameters(
        ({"rounding": "stochastic"}, ValueError, "key=None"),
        (
            {"rounding": "stochastic", "key": np.zeros((3, 2), "uint32")},
            TypeError,
            r"key is uint32\[3, 2\]",
        ),
        ({"rounding": "up"}, ValueError, "rounding='up'"),
        ({"saturate": 1}, TypeError, "saturate=1"),
        ({"format": "float8_e4m4"}, ValueError, "format='float8_e4m4' is unknown"),
        ({"format": None}, TypeError, "format=None"),
        ({"x": np.ones(2, "int32")}, TypeError, "x has dtype int32"),
        ({"x": np.ones(2, "float16")}, ValueError, r"cannot hold; pass x.astype\('float32'\)"),
    )
    def test_bad_input(self, changes, error, message):
        with self.assertRaisesRegex(error, message):
            jaxconv.round_to(**{"x": np.ones(2, "float32"), "format": "bfloat16"} | changes)

    def test_more_elements_than_the_random_bits_can_count_are_refused(self):
        rounded = functools.partial(jaxconv.round_to, format="tf32", rounding="stochastic", key=KEY)
        with self.assertRaisesRegex(ValueError, r"at most 2\*\*32 elements"):
            jax.eval_shape(rounded, jax.ShapeDtypeStruct((2**16, 2**16 + 1), "float32"))


@harness.sampled(2)
class ConvFormatsTest(harness.TestCase):
    @parameterized.parameters(
        (
            "xla",
            {
                "dtype": "float8_e4m3fn",
                "weight_dtype": "float8_e5m2",
                "size": [9, 30],
                "in_channels": 16,
            },
        ),
        (
            "reference",
            {"dtype": "float8_e5m2fnuz", "weight_dtype": "float8_e4m3fnuz", "bias": True},
        ),
        ("im2col", {"dtype": "float8_e5m2", "weight_dtype": "bfloat16", "padding_mode": "reflect"}),
        ("xla", {"numerics": {"operands": ["float8_e4m3fn", "xf32"], "round_sum": "float8_e5m2"}}),
        ("xla", {"numerics": {"out_dtype": "float8_e4m3fnuz", "rounding": "toward_zero"}}),
        (
            "xla",
            {
                "numerics": {"round_result": "bfloat16", "rounding": "stochastic"},
                "activation": "relu",
            },
        ),
    )
    def test_against_the_oracle(self, implementation, fields):
        checks = ["forward", "gradients", "fused"]
        self.check(
            harness.case(**{"size": [7, 6], "padding": 1} | fields, checks=checks), implementation
        )

    @parameterized.parameters(*harness.PURE_JAX)
    def test_int8(self, implementation):
        fields = {"size": [7, 6], "stride": 2, "padding": 1, "groups": 2, "activation": "relu"}
        self.check(
            harness.case(**fields, dtype="int8", bias="int32", residual=True, packed=True),
            implementation,
        )

    def test_int8_sums_in_int32_and_wraps_there(self):
        x = np.full((1, 1, 2**17 + 1), -128, np.int8)
        self.assert_bitwise(
            jaxconv.conv(x, x.reshape(1, -1, 1)), np.full((1, 1, 1), 2**14 - 2**31, np.int32)
        )

    def test_fp8_is_summed_and_stored_in_float32(self):
        x = np.array([448, 2**-9], "float8_e4m3fn").reshape(1, 2, 1)
        y = jaxconv.conv(x, np.ones((2, 1, 1), "float8_e5m2"))
        self.assert_bitwise(y, np.full((1, 1, 1), 448 + 2**-9, np.float32))

    @parameterized.parameters((False, np.nan), (True, 448))
    def test_overflow_in_the_store(self, saturate, expected):
        numerics = Numerics(out_dtype="float8_e4m3fn", saturate=saturate)
        y = jaxconv.conv(np.full((1, 1, 1), 500, "f"), np.ones((1, 1, 1), "f"), numerics=numerics)
        self.assert_values(y.ravel(), [expected])

    @parameterized.product(accumulate=["fast", "exact"], layout=["channels_last", "channels_first"])
    def test_stochastic_rounding_is_unchanged_by_tiling(self, accumulate, layout):
        numerics = {"accumulate": accumulate, "out_dtype": "float8_e5m2", "rounding": "stochastic"}
        case = harness.case(size=[9, 11], batch=2, layout=layout, numerics=numerics)
        arrays = case.make_arrays("dyadic")
        sums = oracle.conv(**arrays, layout=layout)
        expected = jaxconv.round_to(sums, "float8_e5m2", rounding="stochastic", key=case.key)
        tiled = harness.tiled(case, "xla", 0.05)
        self.assertLess(np.prod(harness.plan(tiled, "xla").tile), sums.size / 4)
        self.assert_values(tiled.function("xla")(arrays), expected)

    def test_each_mapped_item_gets_the_random_bits_of_its_own_call(self):
        numerics = Numerics(out_dtype="float8_e5m2", rounding="stochastic")
        call = functools.partial(
            jaxconv.conv, w=harness.dyadic((3, 4, 4)), numerics=numerics, key=KEY
        )
        x = harness.dyadic((2, 1, 9, 4))
        self.assert_values(jax.vmap(call)(x)[1], call(x[1]))


@harness.sampled(2)
class IeeeTest(harness.TestCase):
    @parameterized.product(dtype=["float32", "float64"], name=["add", "multiply"])
    def test_matches_numpy(self, dtype, name):
        source, info = data.stream(0), np.finfo(dtype)
        edges = np.array(
            [0, info.smallest_subnormal, info.tiny, 0.5, 1, 1.5, info.max, np.inf, np.nan], dtype
        )
        edges = np.concatenate([edges, -edges])
        kinds = [
            data.make(each, (20_000,), dtype, source)
            for each in ("random_bits", "subnormal", "tied", "normal")
        ]
        kinds.append(np.ldexp(kinds[3], info.minexp + np.arange(20_000) % 64).astype(dtype))
        pairs = [(left, np.roll(right, 1)) for left in kinds for right in kinds]
        pairs += [
            (kinds[4], -np.nextafter(kinds[4], 0)),
            (edges.repeat(len(edges)), np.tile(edges, len(edges))),
        ]
        a, b = map(np.concatenate, zip(*pairs, strict=True))
        with np.errstate(all="ignore"):
            expected = oracle.store(getattr(np, name)(a, b), dtype)
        for device in harness.devices():
            with jax.default_device(device), jax.enable_x64(dtype == "float64"):
                self.assert_bitwise(
                    oracle.store(jax.jit(getattr(ieee, name))(a, b), dtype), expected
                )


if __name__ == "__main__":
    absltest.main()
