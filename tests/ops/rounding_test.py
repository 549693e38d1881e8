"""Every rounding happens where docs/numerics.md says, however XLA would like to move it."""

import functools

import harness
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxconv
from jaxconv import Numerics
from jaxconv.numerics import activations, rounding
from jaxconv.oracle import propagation
from jaxconv.spec.activation import Activation
from jaxconv.testing import oracle


def awkward_values(dtype, source):
    """Returns every finite value of a 16-bit type, each midpoint, and the neighbours of both."""
    codes = np.arange(2**15, dtype=np.uint16).view(dtype).astype(np.float32)
    values = codes[np.isfinite(codes)].astype(np.float64)
    beyond = np.append(values[1:], 2 * values[-1] - values[-2])
    points = np.concatenate([values, (values + beyond) / 2]).astype(source)
    points = np.concatenate(
        [points, np.nextafter(points, np.inf), np.nextafter(points, 0), [np.inf]]
    )
    return np.concatenate([points, -points]).astype(source)


@harness.sampled(2)
class RoundNearestTest(harness.TestCase):
    @harness.jitted_and_not
    @parameterized.product(dtype=["float16", "bfloat16"], source=["float32", "float64"])
    def test_every_code_and_midpoint(self, dtype, source):
        with np.errstate(all="ignore"):
            x = awkward_values(dtype, source)
            expected = oracle.round_to(x, dtype).astype(source)
            if source == "float32":  # A direct cast rounds once, so it checks the oracle too.
                self.assert_bitwise(expected, x.astype(dtype).astype(source))
        for device in harness.devices():
            with jax.default_device(device), jax.enable_x64():
                actual = self.variant(lambda x: rounding.round_to(x, dtype))(jnp.asarray(x))
                self.assert_bitwise(actual, expected)

    @parameterized.parameters("float16", "bfloat16", "tf32")
    def test_random_bits(self, target):
        x = np.random.default_rng(0).integers(2**32, size=200_000, dtype=np.uint32).view("float32")
        with np.errstate(invalid="ignore"):
            self.assert_values(
                rounding.round_to(jnp.asarray(x), target), oracle.round_to(x, target)
            )

    @parameterized.parameters("silu", "gelu", "gelu_tanh")
    def test_activation_is_within_its_stated_bound(self, name):
        z = np.concatenate([np.linspace(-30, 30, 100_001), np.geomspace(1e-30, 1e30, 999)]).astype(
            "f"
        )
        for device in harness.devices():
            with jax.default_device(device):
                actual = jax.jit(lambda z: activations.activate(z, Activation(name)))(z)
            error = np.abs(
                np.asarray(actual) - oracle.activate(z.astype(float), Activation(name), "float32")
            )
            self.assertTrue((error <= propagation.ACTIVATION_ULPS * 2.0**-23 * np.abs(z)).all())


def column(values, dtype):
    return np.array(values, dtype).reshape(1, -1, 1)


def taps(values, dtype):
    return np.array(values, dtype).reshape(-1, 1, 1)


@harness.sampled(4)
class JitTrapsTest(harness.TestCase):
    """Each function is jitted whole, with the caller's operations on either side of the conv."""

    def expect(self, implementation, function, arrays, expected):
        conv = functools.partial(jaxconv.conv, implementation=implementation)
        for backend in harness.backends(implementation):
            with backend:
                self.assert_values(
                    jax.jit(functools.partial(function, conv))(*arrays).ravel(), expected
                )
                if implementation != "pallas":  # As constants, which XLA folds by other code.
                    self.assert_values(
                        jax.jit(lambda: function(conv, *map(jnp.asarray, arrays)))().ravel(),
                        expected,
                    )

    @parameterized.product(implementation=harness.ALL, dtype=["bfloat16", "float16"])
    def test_a_widening_cast_after_it_keeps_the_rounding(self, implementation, dtype):
        arrays = column([2048, 1], dtype), taps([1, 1], dtype)
        self.expect(
            implementation, lambda conv, x, w: conv(x, w).astype("float32") + 0.5, arrays, [2048.5]
        )

    @harness.each_implementation
    def test_a_narrowing_cast_before_it_keeps_the_rounding(self, implementation):
        def function(conv, x, w):
            return conv(
                x.astype("bfloat16"),
                w,
                (x[0, 0] * 2).astype("bfloat16"),
                numerics=Numerics(out_dtype="float32"),
            )

        self.expect(
            implementation, function, (column([257], "float32"), taps([1], "bfloat16")), [768]
        )

    @harness.each_implementation
    def test_bias_is_added_before_the_only_rounding(self, implementation):
        arrays = column([256, 1], "bfloat16"), taps([1, 1], "bfloat16"), np.ones(1, "bfloat16")
        self.expect(implementation, lambda conv, *arrays: conv(*arrays), arrays, [258])

    @harness.each_implementation
    def test_round_sum_comes_before_the_bias(self, implementation):
        arrays = column([2048, 1], "float16"), taps([1, 1], "float16"), np.ones(1, "float16")
        numerics = Numerics(round_sum="float16")
        self.expect(implementation, lambda conv, *a: conv(*a, numerics=numerics), arrays, [2048])

    @harness.each_implementation
    def test_bias_comes_before_the_residual(self, implementation):
        def function(conv, x, w, bias, residual):
            return conv(x, w, bias, residual=residual)

        large = np.array([2**25], "float32")
        arrays = column([1], "float16"), taps([1], "float16"), large, -large.reshape(1, 1, 1)
        self.expect(implementation, function, arrays, [0])

    @harness.each_implementation
    def test_float16_subnormals_and_overflow(self, implementation):
        numerics = Numerics.preset("ggml_cudnn", round_result="float16")
        arrays = column([1e-5, 2**-24, 40000], "float32"), taps([2], "float16")
        expected = [2 * float(np.float16(1e-5)), 2**-23, np.inf]
        self.expect(implementation, lambda conv, *a: conv(*a, numerics=numerics), arrays, expected)

    @parameterized.parameters(*harness.ALL_BUT_PALLAS)
    def test_the_last_product_is_not_fused_with_an_addition(self, implementation):
        a = np.float32(1 + 2**-12)  # a * a loses its last bit, unless an FMA keeps it.
        arrays = column([a], "float32"), taps([a], "float32"), np.array([-(a * a)])
        self.expect(implementation, lambda conv, x, w, c: conv(x, w, c), arrays, [0])
        self.expect(implementation, lambda conv, x, w, c: conv(x, w) + c, arrays, [0])
        depthwise = [np.repeat(array, 2, -1) for array in arrays]
        self.expect(
            implementation, lambda conv, x, w, c: conv(x, w, c, groups=2), depthwise, [0, 0]
        )

    @parameterized.parameters(*harness.PURE_JAX)
    def test_float64_is_rounded_once(self, implementation):
        with jax.enable_x64():
            arrays = column([1 + 2**-8 + 2**-40], "float64"), taps([1], "float64")
            for field in ("operands", "round_sum", "round_result", "out_dtype"):
                numerics = Numerics(**{field: "bfloat16"})
                function = functools.partial(lambda n, conv, *a: conv(*a, numerics=n), numerics)
                self.expect(implementation, function, arrays, [1.0078125])

    @parameterized.parameters(*harness.ALL_BUT_PALLAS)
    def test_float32_is_not_tf32_unless_asked(self, implementation):
        arrays = np.full((1, 256, 64), 1 + 2**-12, "float32"), np.ones((3, 64, 64), "float32")
        with jax.default_matmul_precision("bfloat16"):
            self.expect(
                implementation, lambda conv, *a: conv(*a)[0, 0, 0], arrays, [192 * (1 + 2**-12)]
            )
        tf32 = Numerics(operands="tf32")
        self.expect(
            implementation, lambda conv, *a: conv(*a, numerics=tf32)[0, 0, 0], arrays, [192]
        )

    @harness.each_implementation
    def test_inf_stays_where_it_is(self, implementation):
        arrays = column([1, np.inf, 1, 1], "float16"), taps([1, 1], "float16")
        self.expect(implementation, lambda conv, *a: conv(*a), arrays, [np.inf, np.inf, 2])

    @parameterized.product(
        [{"implementation": "pallas", "shape": (1, 1, 4, 8), "dtype": "float16"}]
        + [
            {"implementation": name, "shape": shape, "dtype": dtype}
            for name in harness.ALL_BUT_PALLAS
            for shape in [
                (1, 4, 2),
                (1, 200, 32),
                (1, 1, 200, 32),
                (1, 20, 20, 2),
                (1, 20, 20, 32),
                (1, 2, 9, 9, 32),
            ]
            for dtype in ("float32", "bfloat16")
        ]
    )
    @harness.sampled(12)
    def test_zero_padding_times_inf_is_nan(self, implementation, shape, dtype):
        channels = shape[-1]
        x, w = np.ones(shape, dtype), np.ones((3,) * (len(shape) - 2) + (channels, channels), dtype)
        w.flat[0] = np.inf
        expected = oracle.conv(x, w, padding=1).ravel()
        self.assertTrue(np.isnan(expected[0]))
        self.expect(implementation, lambda conv, *a: conv(*a, padding=1), (x, w), expected)

    @harness.cross(
        [
            {"size": [3, 16, 24], "in_channels": 40, "out_channels": 64},
            {"size": [30, 30], "in_channels": 32, "workspace_limit": 400_000},
        ],
        implementation=harness.ALL_BUT_PALLAS,
        dtype=["float32", "bfloat16"],
    )
    def test_fused_equals_step_by_step(self, implementation, **fields):
        problem = harness.case(
            **fields,
            padding=1,
            bias=True,
            residual="float16",
            numerics={"round_sum": "tf32", "round_result": "bfloat16"},
            layout="channels_first",
            patterns=["normal"],
            checks=["forward", "fused"],
        )
        self.check(problem, implementation, jax.jit)


if __name__ == "__main__":
    absltest.main()
