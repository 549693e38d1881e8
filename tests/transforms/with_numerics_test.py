"""`with_numerics` finds every convolution and dot, and changes nothing else."""

import functools
import warnings

import harness
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import jaxconv
from jaxconv import Numerics, with_numerics
from jaxconv.transforms import operations

FP8, EXACT = Numerics(operands="float8_e4m3fn"), Numerics(accumulate="exact")
STOCHASTIC = Numerics(round_result="float8_e4m3fn", rounding="stochastic")
# fp8 rounds it to 1.
X, W = np.full((2, 1, 64), 1.03125, "float32"), np.ones((1, 1, 1), "float32")


def conv(x, w=W):
    return lax.conv(x, w, (1,), "VALID")


def dot(x, w=W):
    return jnp.einsum("nch,cok->noh", x, w)


def own(x, w=W, **options):
    return jaxconv.conv(x, w, layout="channels_first", **options)


def with_custom_jvp(f):
    g = jax.custom_jvp(f)
    g.defjvp(lambda primals, tangents: (g(*primals), 2 * jax.jvp(f, primals, tangents)[1]))
    return g


def with_custom_vjp(f):
    g = jax.custom_vjp(f)
    g.defvjp(lambda *a: (f(*a), a), lambda a, ct: jax.vjp(f, *a)[1](2 * ct))
    return g


def in_shard_map(f):
    mesh = jax.make_mesh(
        (2,), ("a",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2]
    )
    return jax.shard_map(f, mesh=mesh, in_specs=(jax.P("a"), jax.P()), out_specs=jax.P("a"))


def in_while(f):
    return lambda x, w: lax.while_loop(
        lambda s: s[0] < 1, lambda s: (s[0] + 1, f(s[1], w)), (0, x)
    )[1]


WRAPPERS = {
    "nothing": lambda f: f,
    "jit": jax.jit,
    "scan": lambda f: lambda x, w: lax.scan(lambda w, x: (w, f(x[None], w)[0]), w, x)[1],
    "while": in_while,
    "cond": lambda f: lambda x, w: lax.cond(x.sum() > 0, f, lambda x, w: x, x, w),
    "checkpoint": jax.checkpoint,
    "shard_map": in_shard_map,
    "vmap": lambda f: lambda x, w: jax.vmap(f, (None, 0))(x, w[None])[0],
    "custom_jvp": with_custom_jvp,
    "custom_vjp": with_custom_vjp,
}


class RewritingTest(harness.TracingTestCase):
    @parameterized.product(wrapper=list(WRAPPERS), layer=[conv, dot, own])
    @harness.sampled(6)
    def test_inside(self, wrapper, layer):
        f = WRAPPERS[wrapper](layer)
        self.assert_values(with_numerics(f)(X, W), X)
        rewritten = with_numerics(f, FP8)
        self.assert_values(rewritten(X, W), np.ones_like(X))
        self.assertLen(rewritten.report(X, W).replaced, 1)
        if wrapper != "while":  # JAX has no gradient for it.
            dx, dw = jax.jit(jax.grad(lambda *a: rewritten(*a).sum(), (0, 1)))(X, W)
            factor = 2 if "custom" in wrapper else 1
            self.assert_values(dx, np.full(X.shape, factor))
            self.assertEqual(dw.item(), factor * X.size)

    @parameterized.product(wrapper=list(WRAPPERS))
    @harness.sampled(6)
    def test_keys_reach_inside(self, wrapper):
        def run(seed):
            f = WRAPPERS[wrapper](lambda x, w: conv(x, w) + 16 * dot(x, w))
            return with_numerics(f, STOCHASTIC, key=jax.random.key(seed))(X, W)

        first, other = jax.jit(jax.vmap(run))(jnp.arange(2))
        # Each operation gives 1 or 1.125, whatever the other does.
        self.assertEqual(set(np.unique(first)), {17, 17.125, 19, 19.125})
        self.assertFalse(np.array_equal(first[0], first[1]))
        self.assertFalse(np.array_equal(first, other))

    def test_each_step_of_a_while_loop_has_its_own_key(self):
        def twice(x):
            step = lambda s: (s[0] + 1, s[2], conv(x))  # noqa: E731
            return lax.while_loop(lambda s: s[0] < 2, step, (0, x, x))[1:]

        self.assertFalse(
            np.array_equal(*with_numerics(twice, STOCHASTIC, key=jax.random.key(0))(X))
        )

    @parameterized.parameters(with_custom_jvp, with_custom_vjp)
    def test_differentiating_keeps_the_random_bits(self, wrapper):
        f = with_numerics(lambda x: wrapper(conv)(dot(x), W), STOCHASTIC, key=jax.random.key(0))
        self.assert_bitwise(jax.vjp(f, X)[0], f(X))

    def test_a_dot_that_only_a_derivative_has(self):
        identity = jax.custom_vjp(lambda x: x)
        identity.defvjp(lambda x: (x, None), lambda _, ct: (dot(ct),))
        self.assert_values(
            jax.vjp(with_numerics(jax.jit(identity), FP8), X)[1](X)[0], np.ones_like(X)
        )

    @parameterized.parameters(conv, dot, own)
    @harness.sampled(3)
    def test_exact_gradients_in_either_order(self, layer):
        x = np.float32([1e30, 1, -1e30]).reshape(3, 1, 1, 1)
        loss = lambda w: jax.vmap(layer, (0, None))(x, w).sum()  # noqa: E731
        self.assertEqual(jax.grad(with_numerics(loss, EXACT))(W).item(), 1)
        self.assertEqual(with_numerics(jax.grad(loss), EXACT)(W).item(), 1)

    def test_own_numerics_are_kept(self):
        def f(x):
            contraction = jaxconv.contract("nch,cok->noh", x, W)
            return (
                own(x, numerics=Numerics(round_sum="bfloat16")),
                contraction,
                with_numerics(conv, EXACT)(x),
            )

        rewritten = with_numerics(f, FP8)
        self.assertEqual([y.max().item() for y in rewritten(X)], [1.03125, 1, 1.03125])
        self.assertEqual(
            {op.why_left for op in rewritten.report(X).left}, {"it has numerics of its own"}
        )

    def test_types_stay_and_arguments_may_be_any_objects(self):
        def f(x, name, *, twice):
            return {
                name: conv(x, W.astype(x.dtype)) * (2 if twice else 1),
                "name": name,
                "none": None,
            }

        found = with_numerics(f, Numerics.preset("ggml_cudnn"))(
            X.astype("bfloat16"), "y", twice=True
        )
        self.assertEqual((found["y"].dtype, found["name"], found["none"]), ("bfloat16", "y", None))
        self.assert_values(found["y"], 2 * X)

    def test_numpy_arguments_are_seen(self):
        self.assertEqual(with_numerics(lambda a: a @ a, FP8)(X.ravel()), X.size)

    def test_explicit_mesh_axes(self):
        mesh = jax.make_mesh((2,), ("a",), devices=jax.devices("cpu")[:2])
        with jax.set_mesh(mesh):
            x = jax.device_put(X, jax.P("a"))
            y = jax.jit(with_numerics(lambda x: dot(conv(x)), FP8))(x)
        self.assertEqual(y.sharding.spec[0], "a")
        self.assert_values(y, np.ones_like(X))

    def test_a_second_eager_call_compiles_nothing(self):
        f = with_numerics(jax.jit(conv), FP8)
        f(X)
        with jax.log_compiles(), self.assertLogs("jax") as logs:
            f(X)
        self.assertNotIn("Compiling", "".join(logs.output))

    def test_a_checkpoint_policy_still_saves(self):
        f = jax.checkpoint(lambda x: jnp.sin(conv(x)), policy=jax.checkpoint_policies.dots_saveable)
        program = str(jax.make_jaxpr(jax.grad(lambda x: with_numerics(f)(x).sum()))(X))
        self.assertEqual(program.count("jaxconv_conv["), 1)


class ReportTest(harness.TracingTestCase):
    @staticmethod
    def model(x):
        with jax.named_scope("encoder"):
            first = jax.jit(conv)(x)
        return first, jax.jit(conv)(x), dot(x), jnp.arange(3) @ jnp.arange(3)

    @parameterized.parameters(
        (lambda op: "encoder" in op.name, [0]),
        (lambda op: op.index == 1, [1]),
        (lambda op: op.kind == "dot", [2]),
        (lambda op: op.rhs.ndim == 3 and op.result.dtype == "float32", [0, 1, 2]),
    )
    def test_where_chooses_the_layers(self, where, chosen):
        rewritten = with_numerics(self.model, FP8, where=where)
        self.assertEqual([i for i, y in enumerate(rewritten(X)) if y.max() == 1], chosen)
        self.assertEqual([op.index for op in rewritten.report(X).replaced], chosen)

    def test_it_says_what_was_left_and_why(self):
        rewritten = with_numerics(self.model, where=lambda op: op.index != 1)
        report = str(rewritten.report(jax.ShapeDtypeStruct(X.shape, X.dtype)))
        self.assertRegex(
            report, r"2 replaced, 2 left\nreplaced convolution 0: float32\[2, 1, 64\] by"
        )
        self.assertRegex(report, r"encoder/conv, .*with_numerics_test.py:\d+")
        self.assertRegex(report, "left convolution 1: .*`where`.*\nleft dot 3: .*integer sums")

    def test_a_dot_with_its_own_order_is_left(self):
        (plain,) = jax.make_jaxpr(jnp.dot)(X.ravel(), X.ravel()).eqns
        ordered = plain.replace(params=plain.params | {"reduction_order": "any"})  # From JAX 0.12.
        self.assertIsNone(operations.obstacle_of(plain))
        self.assertIn("reduction_order", operations.obstacle_of(ordered))

    def test_the_operands_of_a_contraction(self):
        f = with_numerics(lambda x: jaxconv.contract("nch,cok->noh", x, W, x, alpha=2, beta=3))
        (found,) = f.report(X).replaced
        self.assertEqual((found.lhs.shape, found.rhs.shape), (X.shape, W.shape))

    def test_a_backward_pass_is_marked(self):
        gradient = jax.value_and_grad(
            lambda x: jnp.sin(jax.checkpoint(lambda x: jnp.sin(conv(x)))(x)).sum()
        )
        found = with_numerics(gradient).report(X).replaced
        self.assertEqual([op.is_backward for op in found], [False, False, True])

    @parameterized.parameters(
        (
            lambda a: lax.custom_linear_solve(a.dot, a[0], lambda _, b: b),
            "inside custom_linear_solve",
        ),
        (lambda a: lax.ragged_dot(a, a[None], jnp.int32([2])), "no ragged_dot"),
    )
    def test_what_it_cannot_reach_is_a_warning(self, f, message):
        with self.assertWarnsRegex(UserWarning, message):
            self.assert_values(with_numerics(f)(jnp.eye(2)), f(jnp.eye(2)))
        with warnings.catch_warnings(action="error"):
            with_numerics(f, where=lambda op: False)(jnp.eye(2))

    @parameterized.parameters(
        (functools.partial(with_numerics, FP8), TypeError, "f=Numerics.* is not callable"),
        (functools.partial(with_numerics, conv, "fp8"), TypeError, "numerics='fp8' is not"),
        (functools.partial(with_numerics, conv, where="dot"), TypeError, "where='dot'"),
        (functools.partial(with_numerics, conv, STOCHASTIC), ValueError, "key=None"),
        (
            functools.partial(with_numerics, conv, implementation="x"),
            ValueError,
            "implementation='x'",
        ),
    )
    def test_bad_input(self, call, error, message):
        with self.assertRaisesRegex(error, message):
            call()


if __name__ == "__main__":
    absltest.main()
