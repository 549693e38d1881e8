"""`with_numerics` in a portable mode: every floating-point primitive, and its derivatives."""

import functools
import math

import harness
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import jaxconv
from benchmarks import portable_models
from jaxconv.testing import oracle
from jaxconv.transforms.portable import derivatives

EXACT = jaxconv.Numerics(accumulate="exact")
portable = functools.partial(jaxconv.with_numerics, numerics=EXACT)
INDICES = np.array([2, 0, 2, 2, 1])
POOL = {"window_dimensions": (2, 3), "window_strides": (1, 2), "padding": "SAME"}
# Each gives 2**k times its result for 2**k times x, or the same result if that is not a float.
SCALING = {
    "arithmetic": lambda x: (x + x[0], x - x[:, :1], -abs(x) * 3, x / 0.5, x % abs(x[0, 0])),
    "sums": lambda x: (
        x.sum(0),
        x.sum(),
        lax.cumsum(x, 1, True),
        lax.reduce_window(x, 0.0, lax.add, **POOL),
    ),
    "scatters": lambda x: (
        x.at[INDICES].add(x),
        x.at[INDICES].subtract(x),
        x.at[INDICES].max(x[::-1]),
    ),
    "extremes": lambda x: (
        *(
            x.max(1),
            x.min(),
            jnp.maximum(x, x[0]),
            lax.cummin(x),
            lax.clamp(-abs(x[::-1]), x, abs(x[::-1])),
        ),
        lax.reduce_window(x, -np.inf, lax.max, **POOL),
    ),
    "order": lambda x: (
        x < x[0],
        x == x[0],
        x != 0,
        x.argmax(1),
        x.argmin(),
        x.argsort(),
        jnp.sort(x),
        lax.top_k(x, 2),
        x.astype(bool),
    ),
    "moves": lambda x: (
        *(
            x.T.reshape(-1)[::2],
            jnp.pad(x, 1),
            jnp.where(np.eye(5, 6, dtype=bool), x, x[::-1]),
            x[INDICES],
        ),
        *(
            jnp.concatenate(jnp.split(x, 2, 1)),
            jnp.tile(x, 2),
            jnp.stack([x, x]),
            x.at[1].set(x[0]),
        ),
    ),
    "loops": lambda x: (
        lax.scan(lambda total, row: (total + row, total), x[0], x),
        lax.cond(x[0, 0] > 0, lambda: x + x, lambda: -x),
        lax.fori_loop(0, 3, lambda i, total: total + x[i], x[0]),
    ),
}
DIFFERENTIABLE = ("sums", "extremes", "moves", "loops")


def whole_numbers(dtype):
    return ((np.arange(30) * 7) % 30 - 11).reshape(5, 6).astype(dtype)


def scaled(array, exponent):
    array = np.asarray(array)
    is_float = jnp.issubdtype(array.dtype, jnp.floating)
    return np.ldexp(np.float64(array), exponent).astype(array.dtype) if is_float else array


def total(results):
    return sum(each.sum() for each in jax.tree.leaves(results))


class PrimitivesTest(harness.TestCase):
    @parameterized.product(name=list(SCALING), dtype=("float32", "bfloat16"))
    @harness.sampled(6)
    def test_subnormals_behave_as_any_other_values(self, name, dtype):
        x, exponent = whole_numbers(dtype), {"float32": -145, "bfloat16": -133}[dtype]
        expected = jax.tree.map(lambda a: scaled(a, exponent), jax.jit(SCALING[name])(x))
        for device in harness.devices():
            actual = jax.jit(portable(SCALING[name]))(jax.device_put(scaled(x, exponent), device))
            jax.tree.map(self.assert_values, actual, expected)

    @parameterized.parameters(*DIFFERENTIABLE)
    @harness.sampled(4)
    def test_so_do_subnormal_cotangents_and_tangents(self, name):
        def both_modes(function, unit):
            value = lambda x: jax.tree.leaves(function(x))  # noqa: E731
            results, pull_back = jax.vjp(value, x)
            (gradient,) = pull_back([jnp.full_like(each, unit) for each in results])
            return gradient, jax.jvp(value, (x,), (jnp.full_like(x, unit),))[1]

        x, function = whole_numbers("float32"), SCALING[name]
        actual = jax.jit(functools.partial(both_modes, portable(function)))(np.float32(2**-140))
        expected = jax.jit(functools.partial(both_modes, function))(np.float32(1))
        jax.tree.map(lambda a, b: self.assert_values(a, scaled(b, -140)), actual, expected)

    def test_a_cpu_would_flush_them(self):
        x = jax.device_put(scaled(whole_numbers("float32"), -145), jax.devices("cpu")[0])
        self.assertEqual(jax.jit(SCALING["sums"])(x)[1].item(), 0)

    def test_sums_are_exact_and_rounded_once(self):
        x = np.float32(
            [[1e30, 1, -1e30], [1, 2**-24, 2**-90], [np.inf, 1, 2], [np.inf, -np.inf, 0]]
        )
        self.assert_values(portable(lambda x: x.sum(1))(x), [1, 1 + 2**-23, np.inf, np.nan])
        halves = np.array([256, 1, 2**-30], "bfloat16")
        self.assertEqual(portable(lambda x: lax.cumsum(x))(halves)[-1], 258)

    def test_nan_wins_and_zeros_are_ordered(self):
        x = np.float32([[0.0, -0.0], [1, -np.nan], [-np.inf, -np.inf]])
        most, least, where = portable(lambda x: (x.max(1), x.min(1), x.argmin(1)))(x)
        self.assert_bitwise(most, np.float32([0.0, np.nan, -np.inf]))
        self.assert_bitwise(least, np.float32([-0.0, np.nan, -np.inf]))
        self.assert_values(where, [0, 1, 0])

    def test_roundings_conversions_and_products(self):
        def function(x):
            whole = jnp.floor(x), jnp.ceil(x), jnp.sign(x), jnp.round(x), x.astype(int)
            narrow = x.astype("bfloat16").astype("float32"), jnp.arange(4.0)
            return *whole, *narrow, x**3, jnp.cumprod(x[::-1]), x[1:].prod()

        x = np.float32([-1e-40, 2.5, 1.01, -3])
        expected = (
            np.floor(x),
            np.ceil(x),
            np.sign(x),
            np.round(x),
            x.astype(int),
            x.astype("bfloat16"),
        )
        expected += np.arange(4), np.float32(np.float64(x) ** 3), np.cumprod(x[::-1]), x[1:].prod()
        jax.tree.map(self.assert_values, jax.jit(portable(function))(x), expected)

    def test_the_last_of_repeated_updates_wins(self):
        y = portable(lambda x: jnp.zeros(4).at[INDICES].set(x))(np.float32([1, 2, 3, 4, 5]))
        self.assert_values(y, [2, 5, 4, 0])

    @harness.exhaustive
    def test_float64_and_complex_arithmetic(self):
        with jax.enable_x64():
            x = np.float64([3, 5, 7]) * 2.0**-1070
            actual = portable(lambda x: (x * 3 + x / 2, x.sum(), jnp.sqrt(x), x.max()))(x)
            jax.tree.map(self.assert_bitwise, actual, (x * 3 + x / 2, x.sum(), np.sqrt(x), x.max()))
        z = np.complex64([1 + 2j, 3 - 1j]) * 2.0**-140
        self.assertEqual(
            portable(lambda z: (z * 1j - z.conj()).sum())(z).item(), (z * 1j - z.conj()).sum()
        )

    def test_a_weak_type_stays_weak(self):
        self.assertTrue(portable(lambda: jnp.exp(1.0))().weak_type)

    def test_random_numbers(self):
        def draw(key):
            return jax.random.normal(key, (99,)), jax.random.bernoulli(key, 0.3, (99,))

        close = functools.partial(np.testing.assert_allclose, rtol=1e-5)
        jax.tree.map(close, jax.jit(portable(draw))(jax.random.key(0)), draw(jax.random.key(0)))


class TransformationsTest(harness.TracingTestCase):
    def test_differentiating_inside_or_outside_gives_the_same_exact_sums(self):
        def loss(shared, x):
            return (jnp.tanh(shared) * x).sum() + shared * 2.0**-140

        x, zero = np.float32([1e30, 2**-140, -1e30]), np.float32(0)
        for gradient in (jax.grad(portable(loss)), portable(jax.grad(loss))):
            self.assertEqual(jax.jit(gradient)(zero, x).item(), 2**-139)

    def test_derivatives_have_the_same_formulas_in_every_jax(self):
        def function(x):
            return (3 / x + lax.rsqrt(x)).sum()

        x, before = abs(harness.normal((99,))), str(jax.make_jaxpr(jax.grad(function))(jnp.ones(2)))
        expected = np.float32(-0.5) * (oracle.elementary("rsqrt", x) / x) - 3 / x / x
        for gradient in (jax.grad(portable(function)), portable(jax.grad(function))):
            self.assert_bitwise(jax.jit(gradient)(x), expected)
        self.assertEqual(str(jax.make_jaxpr(jax.grad(function))(jnp.ones(2))), before)

    def test_those_formulas_are_the_derivatives(self):
        for primitive in derivatives._TERMS:
            function, x = getattr(lax, primitive.name), np.float32([0.3, 0.8])
            arguments = [x, x[::-1]][: len(derivatives._TERMS[primitive])]
            with derivatives.fixed():
                actual = jax.jvp(function, arguments, arguments[::-1])
            np.testing.assert_allclose(actual, jax.jvp(function, arguments, arguments[::-1]), 1e-5)

    def test_a_gradient_that_vmap_s_items_share_is_one_exact_sum(self):
        product = jax.vmap(portable(jnp.multiply), (None, 0))
        x = np.float32([1e30, 1, -1e30])
        self.assertEqual(jax.grad(lambda shared: product(shared, x).sum())(1.0), 1)

    def test_second_derivatives_and_a_transpose(self):
        second = jax.jit(jax.hessian(portable(lambda x: jnp.exp(2 * x))))(np.float32(0.5))
        self.assertEqual(second, 4 * oracle.elementary("exp", np.float32(1)))
        spread = portable(lambda x: jnp.broadcast_to(x, 3))
        self.assertEqual(jax.linear_transpose(spread, 1.0)(jnp.array([1e30, 1, -1e30]))[0], 1)

    @parameterized.parameters("vmap", "around shard_map", "inside shard_map", "Explicit", "Auto")
    @harness.sampled(2)
    def test_sums_over_named_and_split_axes(self, how):
        x = np.float32([1e30, 1, -1e30, 2**-23])
        add = functools.partial(lax.psum, axis_name="d")
        kind = jax.sharding.AxisType[how if how[0].isupper() else "Auto"]
        mesh = jax.sharding.Mesh(jax.devices("cpu")[:4], ("d",), (kind,))
        split = functools.partial(jax.shard_map, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P())
        function = {
            "vmap": jax.vmap(portable(add), axis_name="d"),
            "around shard_map": portable(split(add)),
            "inside shard_map": split(portable(add)),
        }.get(how, portable(jnp.sum))
        actual = jax.jit(function)(jax.device_put(x, jax.NamedSharding(mesh, jax.P("d"))))
        self.assertEqual(np.ravel(actual)[0], math.fsum(x))

    def test_jaxconv_s_own_norms_become_their_portable_forms(self):
        x, gamma = harness.normal((2, 5, 4)), harness.normal((4,), seed=1)

        def block(x, **options):
            y = jaxconv.rms_norm(x, gamma, activation="gelu", **options)
            return jaxconv.group_norm(y, gamma, None, groups=2, **options)

        self.assert_bitwise(portable(block)(x), block(x, numerics=EXACT))

    def test_the_cotangents_of_a_fused_norm_s_two_results_are_added_portably(self):
        def both(x):
            options = {"norm": jaxconv.Norm(jnp.ones(1), 1.0), "return_prenorm": True}
            return jaxconv.conv(x, jnp.ones((1, 1, 1)), numerics=EXACT, **options)

        tiny = jnp.full((1, 1, 1), 2**-140)
        self.assertEqual(jax.vjp(both, jnp.zeros((1, 1, 1)))[1]((tiny, tiny))[0].item(), 2**-139)

    def test_an_export_of_any_length(self):
        function = jax.jit(portable(lambda x: jax.nn.softmax(x) / x.shape[0]))
        exported = jax.export.export(function)(
            jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), "float32")
        )
        x = harness.normal((7,))
        self.assert_bitwise(exported.call(x), function(x))


class CompileTest(harness.TestCase):
    @harness.exhaustive
    def test_everything_lowers_for_a_gpu_and_for_a_tpu_with_no_float64(self):
        def everything(x):
            return total([each(x) for each in SCALING.values()]) + jnp.tanh(jnp.sqrt(x)).sum()

        traced = jax.jit(jax.value_and_grad(portable(everything))).trace(whole_numbers("float32"))
        texts = [traced.lower(lowering_platforms=(each,)).as_text() for each in ("tpu", "cuda")]
        self.assertEqual(["f64" in text for text in texts], [False, True])

    @harness.exhaustive
    def test_an_h100_gets_only_ieee_instructions(self):
        def block(x, w):
            y = jaxconv.conv(x, w, w[0, 0], norm=jaxconv.Norm(w[0, 0]), activation="gelu")
            return jax.nn.softmax(jnp.sin(y) ** y / jnp.sqrt(y)).astype("bfloat16")

        harness.require_compiler(self)
        arguments = harness.normal((1, 5, 4)), harness.normal((1, 4, 4))
        self.assertEmpty(portable_models.unportable_instructions(portable(block), *arguments))
        plain = portable_models.unportable_instructions(jax.nn.softmax, arguments[0])
        self.assertTrue(any(".approx" in each for each in plain), plain)


class OptaxTest(harness.TracingTestCase):
    @harness.exhaustive
    def test_a_step_of_a_flax_model_with_dropout_batch_norm_and_pooling(self):
        import optax  # CI's newest JAX has neither.
        from flax import nnx

        def step(x):
            rngs = nnx.Rngs(0)
            pool = functools.partial(nnx.max_pool, window_shape=(2,), strides=(2,))
            layers = nnx.BatchNorm(2, rngs=rngs), nnx.Dropout(0.2, rngs=rngs), pool, nnx.elu
            model = nnx.Sequential(nnx.Linear(2, 2, rngs=rngs), *layers)
            rule = optax.chain(optax.clip_by_global_norm(1), optax.adamw(0.1, eps=0.01))
            optimiser = nnx.Optimizer(model, rule, wrt=nnx.Param)
            optimiser.update(model, nnx.grad(lambda model: (model(x) ** 2).mean())(model))
            return nnx.state(model, nnx.Param)

        x, close = (
            harness.normal((3, 4, 2)),
            functools.partial(np.testing.assert_allclose, atol=1e-5),
        )
        jax.tree.map(close, jax.jit(portable(step))(x), jax.jit(step)(x))


class RefusalsTest(harness.TestCase):
    @parameterized.parameters(
        (lambda x: jnp.fft.rfft(x), "fft", "no portable form"),
        (lambda x: jnp.arctan2(x, 2.0), "atan2", "no portable form"),
        (lambda x: jnp.exp(x * 1j), "exp", "complex numbers"),
        (lambda x: x.at[0].apply(jnp.sin), "scatter", "a function of its own"),
        (lambda x: jax.pure_callback(np.sin, jax.typeof(x), x), "pure_callback", "no portable"),
    )
    def test_the_error_names_the_primitive_and_the_line(self, function, name, reason):
        line = f"whole_function_test.py:{function.__code__.co_firstlineno}"
        x = jnp.ones(4)
        for run in (portable(function), jax.jit(portable(function))):
            with self.assertRaisesRegex(
                NotImplementedError, rf"give {name} \(at .*{line}.*{reason}"
            ):
                run(x)
        self.assert_values(abs(portable(function, where=lambda _: True)(x)), abs(function(x)))

    def test_a_function_in_float64(self):
        with jax.enable_x64(), self.assertRaisesRegex(NotImplementedError, "exp .* float64"):
            portable(jnp.exp)(np.ones(2))

    def test_a_call_with_fast_numerics_of_its_own_gets_a_warning(self):
        own, x = jaxconv.Numerics(operands="float16"), jnp.ones((1, 1, 1))
        with self.assertWarnsRegex(UserWarning, "jaxconv_conv .*whole_function_test.py.* fast"):
            portable(lambda x: jaxconv.conv(x, x, numerics=own))(x)


if __name__ == "__main__":
    absltest.main()
