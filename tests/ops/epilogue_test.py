"""Every activation, Snake's alpha for each channel, and residuals that broadcast."""

import functools

import harness
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxconv
from jaxconv.check.problems import CausalProblem, ConvProblem, TransposedProblem
from jaxconv.numerics import activations, arithmetic
from jaxconv.oracle.activations import activation_slope
from jaxconv.oracle.rounding import widen
from jaxconv.spec.activation import ACTIVATIONS, parse_activation
from jaxconv.testing import oracle, verify

EXACT = jaxconv.Numerics(accumulate="exact")
SMOOTH = [name for name, row in ACTIVATIONS.items() if not row.is_piecewise_linear]
SNAKE = {"activation": ["snake", "per_channel"]}
BOTH = {"checks": ["forward", "gradients"], "batch": 2}
FIRST = {"layout": "channels_first"}
ONE = np.ones((1, 1, 1), "float32")
FAST = [name for name in ("xla", "cpu") if name in harness.ALL]
LAYERS = (
    {"size": [5, 6], "residual_shape": [2, 1, 1, 8], "bias": True, **SNAKE},
    {"size": [5, 6], "residual_shape": [5, 1], "kernel": 1, "groups": 2, **FIRST, **SNAKE},
    {"size": [9], "residual_shape": [7, 8], "norm": True, "dtype": "bfloat16"},
    {
        "size": [4],
        "residual_shape": [2, 8, 1],
        "kind": TransposedProblem,
        "stride": 2,
        **FIRST,
        **SNAKE,
    },
    {"size": [6], "residual_shape": [1], "kind": CausalProblem, "chunks": [2, 4], **SNAKE},
)


class ActivationTest(harness.TestCase):
    @parameterized.parameters(*SMOOTH, (("elu", 0.3),), (("snake", 2.5),))
    @harness.sampled(3)
    def test_a_portable_one_and_its_slope_are_rounded_once(self, activation):
        halves = np.arange(2**16, dtype="uint16").view("bfloat16").astype("float32")
        z = np.concatenate([halves, harness.normal((2**14,), scale=4.0)])
        apply = functools.partial(
            activations.activate, activation=parse_activation(activation), ops=arithmetic.PORTABLE
        )
        value, slope = jax.jit(lambda z: jax.jvp(apply, (z,), (jnp.ones_like(z),)))(z)
        expected = oracle.activate(z, activation, "float32")
        self.assert_bitwise(arithmetic.convert(value, "float32"), oracle.store(expected, "float32"))
        slopes = activation_slope(widen(z), parse_activation(activation), "float32")
        self.assert_values(slope, oracle.store(slopes, "float32"))

    @parameterized.product(name=("elu", "tanh", "sigmoid", "snake"), implementation=harness.ALL[2:])
    @harness.sampled(8)
    def test_a_fast_one_is_within_the_bound(self, name, implementation):
        fields = {"dtype": "bfloat16", "numerics": {"out_dtype": "float32"}, "norm": name == "elu"}
        self.check(harness.case(size=[12], activation=name, **fields, **BOTH), implementation)

    @parameterized.parameters(*FAST)
    def test_each_is_within_8_ulps_of_any_input_and_closes_on_minus_inf(self, implementation):
        z = np.arange(2**16, dtype="uint16").view("float16").astype("float32")
        z = np.concatenate([z[np.isfinite(z)], [1e30, -1e30, 1e-30, 3e38]], dtype="float32")
        for name in SMOOTH:
            run = functools.partial(jaxconv.conv, activation=name, implementation=implementation)
            y = np.asarray(run(np.append(z, np.float32(-np.inf))[None, :, None], ONE)).ravel()
            error = np.abs(y[:-1] - oracle.activate(z, name, "float32"))
            self.assertLessEqual((error - 8 * 2**-23 * (np.abs(z) + (name == "sigmoid"))).max(), 0)
            if name in ("silu", "gelu", "gelu_tanh"):
                self.assertEqual(y[-1].tobytes(), np.float32(-0.0).tobytes())

    def test_a_portable_silu_keeps_a_subnormal_result(self):
        y = jaxconv.conv(ONE * 2e-38, ONE, activation="silu", numerics=EXACT)
        self.assert_bitwise(y, ONE * 2e-38 / 2)

    @parameterized.parameters(*harness.ALL[2:])
    def test_a_fast_norm_takes_values_whose_squares_overflow(self, implementation):
        x = np.float32([[1.4e19] * 40, [-1e37] * 40, [3] * 40])
        gamma, expected = np.ones(40, "float32"), np.sign(x)
        for backend in harness.backends(implementation):
            with backend:
                if implementation != "cpu":
                    norm = functools.partial(jaxconv.rms_norm, implementation=implementation)
                    y, pull_back = jax.vjp(norm, x, gamma)
                    np.testing.assert_allclose(y, expected, rtol=1e-5)
                    np.testing.assert_allclose(pull_back(y)[1], 3, rtol=1e-5)
                if implementation != "pallas":
                    options = {"norm": jaxconv.Norm(gamma), "implementation": implementation}
                    y = jaxconv.conv(x[None], np.eye(40, dtype="float32")[None], **options)
                    np.testing.assert_allclose(y[0], expected, rtol=1e-5)


class LayersTest(harness.TestCase):
    @harness.cross(LAYERS, implementation=FAST)
    @harness.sampled(6)
    def test_fast(self, implementation, kind=ConvProblem, **fields):
        problem = harness.case(kind, residual=True, **fields, **BOTH)
        self.check(problem, implementation)
        if kind is ConvProblem and implementation == "xla":
            self.check(
                harness.tiled(problem.changed(checks=["forward"], patterns=["normal"]), "xla", 0.1)
            )

    @parameterized.parameters(
        LAYERS[0] | {"numerics": {"accumulate": "exact"}},
        LAYERS[1] | {"numerics": {"accumulate": "sequential"}},
    )
    @harness.sampled(2)
    def test_portable(self, **fields):
        name = FAST[-1] if fields["numerics"]["accumulate"] == "exact" else "xla"
        self.check(harness.case(residual=True, **fields, **BOTH), name)

    def test_the_hopper_kernel_takes_the_residual_and_refuses_the_alphas(self):
        problem = harness.case(size=[9], residual=True, residual_shape=[8], dtype="bfloat16")
        self.check(problem, "pallas")
        self.assertIn("one alpha", problem.changed(**SNAKE).why_unsupported("pallas"))


class ByHandTest(harness.TracingTestCase):
    X, W = harness.normal((4, 8, 3)), harness.normal((3, 3, 4), seed=1)
    ALPHA, RESIDUAL = np.float32([0.5, -2, 1, 3]), harness.normal((8, 1), seed=2)

    def fused(self, x, alpha, residual, **options):
        return jaxconv.conv(
            x, self.W, padding=1, residual=residual, activation=("snake", alpha), **options
        )

    def by_hand(self, x, alpha, residual):
        z = jaxconv.conv(x, self.W, padding=1) + residual
        return z + jnp.sin(alpha * z) ** 2 / alpha

    def assert_agree(self, function, expected, *arrays):
        def both(function):
            return jax.jit(jax.value_and_grad(lambda *a: (function(*a) ** 2).mean(), (0, 1, 2)))(
                *arrays
            )

        close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)
        jax.tree.map(close, both(function), both(expected))

    @parameterized.parameters((0, None, None), (None, 0, None), (0, 0, 0))
    @harness.sampled(3)
    def test_under_vmap(self, *axes):
        given = zip((self.X, self.ALPHA, self.RESIDUAL), axes, strict=True)
        arrays = [a if axis is None else np.stack([a, 2 * a]) for a, axis in given]
        self.assert_agree(jax.vmap(self.fused, axes), jax.vmap(self.by_hand, axes), *arrays)

    @parameterized.parameters(0, 1, "manual")
    @harness.sampled(3)
    def test_sharded(self, axis):
        mesh, fused = jax.sharding.Mesh(jax.devices("cpu")[:2], ("d",)), self.fused
        spec = jax.P(None, "d") if axis else jax.P("d")
        if axis == "manual":
            specs = {"in_specs": (spec, jax.P(), jax.P("d")), "out_specs": spec}
            fused = jax.shard_map(functools.partial(fused, axis_names="d"), mesh=mesh, **specs)
        x = jax.device_put(self.X, jax.NamedSharding(mesh, spec))
        self.assert_agree(fused, self.by_hand, x, self.ALPHA, self.RESIDUAL)

    def test_verify_takes_both(self):
        y = self.fused(self.X, self.ALPHA, self.RESIDUAL)
        check = functools.partial(verify, self.X, self.W, y, padding=1, residual=self.RESIDUAL)
        self.assertTrue(check(activation=("snake", self.ALPHA)).ok)
        self.assertFalse(check(activation=("snake", self.ALPHA[::-1])).ok)

    def test_an_alpha_of_zero_leaves_its_channel_alone(self):
        y = self.fused(self.X, np.zeros(4, "float32"), None)
        self.assert_values(y, jaxconv.conv(self.X, self.W, padding=1))

    def test_bad_input(self):
        with self.assertRaisesRegex(ValueError, r"alpha has shape \(2,\); pass shape \(4,\)"):
            self.fused(self.X, self.ALPHA[:2], None)
        with self.assertRaisesRegex(ValueError, "with no norm"):
            self.fused(self.X, self.ALPHA, None, norm=jaxconv.Norm(self.ALPHA))
        with self.assertRaisesRegex(ValueError, r"residual has shape \(8,\).*broadcasts to it"):
            self.fused(self.X, self.ALPHA, self.RESIDUAL[:, 0])


if __name__ == "__main__":
    absltest.main()
