"""`group_norm`, and both norms in the portable modes."""

import functools

import harness
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from flax import nnx

import jaxconv
from jaxconv.check.problems import GroupNormProblem, RmsNormProblem
from jaxconv.testing import group_norm_error_bound, oracle, verify

EXACT = jaxconv.Numerics(accumulate="exact")
FIRST = {"layout": "channels_first"}
X, GAMMA, BETA = (
    harness.normal((4, 5, 6)),
    harness.normal((6,), seed=1),
    harness.normal((6,), seed=2),
)
CASES = (
    {"size": [5, 3], "groups": 2, "activation": "silu"},
    {"size": [7], "groups": 6, "dtype": "bfloat16", "bias": False, **FIRST},
    {"size": [2, 3, 4], "groups": 3, "axes": [-2, -1], "activation": "tanh", **FIRST},
    {"size": [3], "groups": 1, "axes": [], "dtype": "float16", "activation": "relu"},
    {"size": [], "groups": 2, "dtype": "float8_e4m3fn", "gamma_dtype": "bfloat16"},
    {"size": [4], "groups": 3, "dtype": "float64"},
)


def problem(**fields):
    defaults = {"name": "test", "batch": 2, "channels": 6, "checks": ["forward", "gradients"]}
    return GroupNormProblem(**defaults | fields)


def with_gradients(function, *arrays):
    y, pull_back = jax.vjp(function, *arrays)
    return y, *pull_back(jnp.asarray(harness.normal(y.shape, seed=9), y.dtype))


class GroupNormTest(harness.TestCase):
    @parameterized.parameters(*CASES)
    @harness.sampled(2)
    def test_within_the_bound(self, **fields):
        self.check(problem(**fields, checks=["forward", "gradients", "fused"]))

    @parameterized.parameters(
        (lambda **_: nnx.GroupNorm(6, 2, **_), {"groups": 2}),
        (lambda **_: nnx.InstanceNorm(6, **_), {"groups": 6}),
        (lambda **_: nnx.LayerNorm(6, **_), {"groups": 1, "axes": ()}),
    )
    @harness.sampled(2)
    def test_it_and_its_oracle_are_flax_s_layers(self, make, options):
        layer = make(epsilon=1e-5, rngs=nnx.Rngs(0))
        layer.scale[...], layer.bias[...] = GAMMA, BETA
        for function in (jaxconv.group_norm, oracle.group_norm):
            np.testing.assert_allclose(function(X, GAMMA, BETA, **options), layer(X), atol=1e-5)

    @parameterized.parameters(
        {"size": [70, 61], "channels": 36, "groups": 4, "activation": "silu"},
        {"size": [3, 4, 5], "axes": [2, 3], "groups": 1, "dtype": "float16", "bias": False},
        {"size": [20], "groups": 3, "activation": ["snake", 2.0]},
        {"size": [17], "groups": 2, "activation": "gelu", **FIRST},
        {"size": [33], "groups": 1, "activation": "leaky_relu"},
        {"size": [5, 7], "channels": 16, "groups": 16, "dtype": "bfloat16", **FIRST},
        {"size": [70001], "groups": 2, "activation": "elu", **FIRST},
    )
    @harness.needs_cpu_kernels
    @harness.sampled(4)
    def test_the_cpu_kernel(self, **fields):
        case = problem(**fields, checks=["forward", "gradients", "repeat"], out_dtype="float32")
        arrays = case.make_arrays("normal")
        both = jax.jit(lambda arrays: with_gradients(case.function("xla"), arrays))
        self.assertEqual(both.lower(arrays).as_text().count("@jaxconv_cpu_"), 2)
        call, (y, gradients) = case.with_arrays(arrays).oracle(case.checked_rows()), both(arrays)
        np.testing.assert_allclose(y, call.as_output(call.result()), atol=1e-5)
        # The bound says little of groups this large.
        for name, expected in call.gradients(call.as_rows(harness.normal(y.shape, seed=9))).items():
            unit = max(float(jnp.finfo(expected.dtype).eps), 1e-5) * float(abs(expected).max())
            np.testing.assert_allclose(np.float64(gradients[name]), np.float64(expected), atol=unit)
        self.check(case)

    @parameterized.parameters(False, True)
    def test_a_large_mean_or_spread_costs_little_accuracy(self, is_exported):
        x = harness.normal((3, 4000, 6)) * np.float32([1, 1e30, 1e35])[:, None, None]
        x += np.float32([1e6, 0, 3e38])[:, None, None]
        norm = jax.jit(lambda x: jaxconv.group_norm(x, None, None, groups=2))
        actual = jax.export.export(norm)(x).call(x) if is_exported else norm(x)
        np.testing.assert_allclose(actual, oracle.group_norm(x, None, None, groups=2), atol=1e-5)

    def test_verify_takes_it_and_can_fail(self):
        y, bound = (
            f(X, GAMMA, BETA, groups=2) for f in (jaxconv.group_norm, group_norm_error_bound)
        )
        self.assertTrue(verify(X, GAMMA, y, BETA, groups=2, op="group_norm").ok)
        self.assertFalse(verify(X, GAMMA, y, BETA, groups=3, op="group_norm").ok)
        self.assertLess(bound.max(), 1e-4)
        dy = harness.normal(X.shape, seed=9)
        _, *gradients = with_gradients(
            functools.partial(jaxconv.group_norm, groups=2), X, GAMMA, BETA
        )
        for name, gradient in zip(("x", "gamma", "bias"), gradients, strict=True):
            options = {"groups": 2, "op": "group_norm", "gradient": name, "dy": dy}
            self.assertTrue(verify(X, GAMMA, gradient, BETA, **options).ok)
            self.assertFalse(verify(X, GAMMA, gradient * 1.01, BETA, **options).ok)

    @parameterized.parameters(
        ({"groups": 4}, "groups=4 does not divide x's 6 channels"),
        ({"groups": 0}, "groups=0 is too small"),
        ({"axes": (2,)}, r"axes=\(2,\).*pass some of \[0, 1\]"),
        ({"axes": (1, -2)}, "once each"),
        ({"beta": BETA[:3]}, r"beta has shape \(3,\); pass shape \(6,\)"),
        ({"numerics": jaxconv.Numerics(operands="float16")}, "numerics has operands="),
        ({"activation": ("snake", GAMMA)}, "is only for the convolution"),
    )
    def test_bad_input(self, changes, message):
        with self.assertRaisesRegex(ValueError, message):
            jaxconv.group_norm(**{"x": X, "gamma": GAMMA, "beta": BETA, "groups": 2} | changes)

    def test_an_empty_batch_and_an_export_of_any_length(self):
        function = jax.jit(functools.partial(jaxconv.group_norm, groups=2))
        self.assert_values(with_gradients(function, X[:0], GAMMA, BETA)[2], np.zeros(6))
        x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, n, 6"), "float32")
        exported = jax.export.export(function)(x, GAMMA, BETA)
        np.testing.assert_allclose(
            exported.call(X, GAMMA, BETA), function(X, GAMMA, BETA), atol=1e-5
        )


class PortableTest(harness.TestCase):
    PATTERNS = ("normal", "dyadic", *harness.data.EXTREME_PATTERNS)

    @parameterized.parameters(*CASES)
    @harness.sampled(6)
    def test_group_norm_has_the_oracle_s_bits(self, **fields):
        patterns = ["normal"] if fields.get("dtype") == "float64" else self.PATTERNS
        self.check(problem(**fields, accumulate="exact", patterns=patterns))

    def test_rms_norm_has_the_oracle_s_bits(self):
        fields = {"size": [9], "channels": 5, "clamp": True, "eps": 0.5, "activation": "gelu"}
        fields |= {"checks": ["forward", "gradients"], "patterns": self.PATTERNS}
        self.check(RmsNormProblem(name="test", accumulate="exact", **fields))

    @parameterized.parameters(
        {"numerics": {"accumulate": "exact"}, "activation": "silu", "groups": 2, **FIRST},
        {"numerics": {"accumulate": "sequential"}, "dtype": "bfloat16"},
    )
    @harness.sampled(2)
    def test_a_fused_norm_has_the_oracle_s_bits(self, **fields):
        fields |= {"checks": ["forward", "gradients"], "patterns": self.PATTERNS}
        self.check(
            harness.case(size=[6], norm=True, **fields),
            harness.ALL_BUT_PALLAS[-1 - ("dtype" in fields)],
        )

    def test_subnormals_are_kept(self):
        one = np.ones((1, 1, 1), "float32")
        y = jaxconv.conv(one * 1e-39, one, norm=jaxconv.Norm(one[0, 0]), numerics=EXACT)
        np.testing.assert_allclose(y, 1e-35, rtol=1e-5)

    @harness.exhaustive
    def test_tangents_are_the_fast_ones_and_vmap_changes_no_bit(self):
        fast = functools.partial(jaxconv.group_norm, groups=2, activation="silu")
        exact, given = functools.partial(fast, numerics=EXACT), (X, GAMMA, BETA)
        tangents = [jax.jvp(each, given, (X[::-1], BETA, GAMMA))[1] for each in (exact, fast)]
        np.testing.assert_allclose(*tangents, atol=1e-5)

        def by_item(x, *vectors):
            return jax.vmap(exact, (0, None, None))(x[:, None], *vectors)[:, 0]

        results = [with_gradients(each, *given) for each in (by_item, exact)]
        jax.tree.map(self.assert_bitwise, *results)


class ShardedTest(harness.TracingTestCase):
    @parameterized.product(
        kind=("Auto", "Explicit"), axis=(0, 1, 2), numerics=(jaxconv.Numerics(), EXACT)
    )
    @harness.exhaustive
    def test_any_axis_may_be_split(self, kind, axis, numerics):
        x = harness.normal((2, 16, 6))
        norm = functools.partial(jaxconv.group_norm, groups=3, numerics=numerics)
        run = jax.jit(functools.partial(with_gradients, norm))
        expected = run(x, GAMMA, BETA)
        mesh = jax.make_mesh(
            (2,), ("d",), (jax.sharding.AxisType[kind],), devices=jax.devices("cpu")[:2]
        )
        with jax.set_mesh(mesh):
            x, dy = (
                jax.device_put(a, jax.P(*[None] * axis, "d"))
                for a in (x, harness.normal(x.shape, seed=9))
            )
            y, pull_back = jax.vjp(jax.jit(norm), x, GAMMA, BETA)
            actual = y, *pull_back(jax.device_put(dy, y.sharding))
        if axis < 2:
            self.assertEqual(y.sharding.shard_shape(y.shape), x.sharding.shard_shape(x.shape))
        for one, other in zip(actual, expected, strict=True):
            np.testing.assert_allclose(one, other, rtol=0, atol=0 if numerics.is_portable else 1e-5)

    @harness.exhaustive
    def test_shard_map_adds_the_vectors_gradients_exactly(self):
        norm = functools.partial(jaxconv.group_norm, groups=3, numerics=EXACT)
        mesh = jax.sharding.Mesh(jax.devices("cpu")[:4], ("d",))
        specs = {"in_specs": (jax.P("d"), jax.P(), jax.P()), "out_specs": jax.P("d")}
        results = (
            jax.jit(functools.partial(with_gradients, each))(X, GAMMA, BETA)
            for each in (jax.shard_map(norm, mesh=mesh, **specs), norm)
        )
        jax.tree.map(self.assert_bitwise, *results)


if __name__ == "__main__":
    absltest.main()
