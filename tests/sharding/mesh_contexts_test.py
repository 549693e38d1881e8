"""Split calls under JAX's transformations and on unusual meshes, against the same call unsplit."""

import functools
import tempfile

import harness
import jax
import jax.numpy as jnp
import meshes
import numpy as np
from absl.testing import absltest, parameterized
from flax import nnx
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import AxisType

import jaxconv
from jaxconv.nnx import Conv

P = jax.P
JIT_MODES = meshes.MODES[:2]
X, W = harness.dyadic((4, 16, 4), "float32"), harness.dyadic((3, 4, 4), "float32")
conv = functools.partial(jaxconv.conv, padding=1, padding_mode="reflect")


def put(array, mesh, *entries):
    return jax.device_put(array, jax.NamedSharding(mesh, P(*entries)))


def gradients(function):
    def both(x, w):
        y, backward = jax.vjp(function, x, w)
        return y, *backward(jnp.sign(y))

    return both


def in_scan(x, w):
    return jax.lax.scan(lambda x, _: (jnp.sign(conv(x, w)) + x, None), x, length=2)[0]


def second_order(x, w):
    return jax.grad(lambda x: (jax.grad(lambda w: (conv(x, w) * x).sum())(w) * w).sum())(x)


def streamed(x, w):
    first, history = jaxconv.causal_conv(x, w, history=jaxconv.initial_history(x, w))
    return first + jaxconv.causal_conv(x, w, history=history)[0]


def stochastically(x, _):
    return jaxconv.round_to(x * 1.125, "float8_e5m2", rounding="stochastic", key=jax.random.key(0))


FUNCTIONS = {
    "vmap_of_x": gradients(lambda x, w: jax.vmap(conv, (0, None))(x[:, None], w)),
    "vmap_of_w": gradients(lambda x, w: jax.vmap(conv, (None, 0))(x, jnp.stack([w, -w]))),
    "jvp": lambda x, w: jax.jvp(conv, (x, w), (x, w)),
    "second_order": second_order,
    "checkpoint": gradients(jax.checkpoint(conv)),
    "scan": gradients(in_scan),
    "stream_split_in_time": gradients(streamed),
    "round_to": gradients(stochastically),
    "im2col": gradients(lambda x, _: jaxconv.im2col(x, 3, stride=2, padding=1)),
    "packed": gradients(lambda x, w: conv(x, jaxconv.pack_weights(w))),
}


class ContextsTest(harness.TracingTestCase):
    def assert_same(self, actual, expected):
        for ours, unsplit in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
            self.assert_values(ours, unsplit)

    @parameterized.product(name=list(FUNCTIONS), mode=JIT_MODES)
    @harness.sampled(8)
    def test_transformations(self, name, mode):
        mesh, function = meshes.mesh(mode), jax.jit(FUNCTIONS[name])
        with jax.set_mesh(mesh):
            actual = function(put(X, mesh, "a", "b"), put(W, mesh))
        self.assert_same(actual, function(X, W))

    @parameterized.parameters(*JIT_MODES)
    def test_an_eager_call_keeps_the_split(self, mode):
        x = put(X, meshes.mesh(mode), "a", "b")
        y = conv(x, W)
        self.assertTrue(y.sharding.is_equivalent_to(x.sharding, 3), y.sharding)
        self.assert_values(y, conv(X, W))

    @parameterized.parameters(
        ((2, 4), (AxisType.Auto, AxisType.Explicit)),
        ((2, 4), (AxisType.Explicit, AxisType.Auto)),
        ((1, 4), (AxisType.Auto, AxisType.Explicit)),
        ((1, 1), (AxisType.Explicit, AxisType.Explicit)),
    )
    @harness.sampled(2)
    def test_mixed_and_trivial_axes(self, shape, types):
        mesh = jax.make_mesh(shape, ("a", "b"), types, devices=jax.devices("cpu"))
        with jax.set_mesh(mesh):
            arguments = put(X, mesh, "a", "b"), put(W, mesh)
            compiled = jax.jit(gradients(conv)).lower(*arguments).compile()
            actual = compiled(*arguments)
        self.assert_same(actual, gradients(conv)(X, W))
        self.assertNotIn("all-gather", compiled.as_text())

    @parameterized.parameters(True, False)
    @harness.sampled(2)
    def test_shard_map_over_some_axes(self, check_vma):
        mesh = meshes.mesh("explicit")
        specs = {"in_specs": (P(None, "b"), P()), "out_specs": P(None, "b")}
        inner = functools.partial(conv, axis_names="b")
        function = jax.shard_map(inner, axis_names={"b"}, check_vma=check_vma, **specs)
        with jax.set_mesh(mesh):
            actual = jax.jit(gradients(function))(put(X, mesh, "a", "b"), put(W, mesh))
        self.assert_same(actual, gradients(conv)(X, W))

    @parameterized.parameters(*JIT_MODES)
    @harness.sampled(2)
    def test_export(self, mode):
        mesh = meshes.mesh(mode)
        arguments = put(X, mesh, "a", "b"), put(W, mesh)
        exported = jax.export.export(jax.jit(conv))(*arguments)
        self.assert_values(exported.call(*arguments), conv(X, W))

    @parameterized.parameters(*JIT_MODES)
    @harness.sampled(2)
    def test_a_flax_layer(self, mode):
        layer, mesh = Conv(4, 4, 3, kernel_init=lambda *_: W, rngs=nnx.Rngs(0)), meshes.mesh(mode)
        step = jax.jit(jax.grad(lambda layer, x: (layer(x) * x).sum()))
        with jax.set_mesh(mesh):
            actual = step(put(layer, mesh), put(X, mesh, "a", "b"))
        self.assert_same(actual, step(layer, X))

    @harness.exhaustive
    def test_a_persistent_cache_does_not_mix_calls_up(self):
        """The two calls have the same shapes, so their modules differ only in the digest."""
        x, folder = put(X, meshes.mesh("automatic"), "a", "b"), tempfile.TemporaryDirectory()
        settings = {"compilation_cache_dir": self.enter_context(folder)}
        self.addCleanup(compilation_cache.reset_cache)
        for name, value in (settings | {"persistent_cache_min_compile_time_secs": 0}).items():
            self.addCleanup(jax.config.update, f"jax_{name}", getattr(jax.config, f"jax_{name}"))
            jax.config.update(f"jax_{name}", value)
        compilation_cache.reset_cache()
        for mode in ("zeros", "circular") * 2:
            jax.clear_caches()
            expected = jaxconv.testing.oracle.conv(X, W, padding=1, padding_mode=mode)
            self.assert_values(conv(x, W, padding_mode=mode), expected)


class ErrorsTest(harness.TracingTestCase):
    def in_shard_map(self, function):
        mesh, specs = meshes.mesh("explicit"), {"in_specs": P(None, "b"), "out_specs": P(None, "b")}
        return jax.eval_shape(jax.shard_map(function, mesh=mesh, **specs), put(X, mesh, None, "b"))

    @parameterized.parameters(
        ({"axis_names": "c"}, ValueError, r"has 'c'.*\['a', 'b'\]"),
        ({"axis_names": [("b", "b")]}, ValueError, "'b' twice"),
        ({"axis_names": ["a", "b"]}, ValueError, "axis_names=.* has 2 entries"),
        ({"axis_names": {"b"}}, TypeError, "pass a list"),
        ({"axis_names": "b", "padding": 0}, ValueError, r"\(4, 14, 4\).*multiple of 4"),
    )
    def test_axis_names(self, options, error, message):
        with self.assertRaisesRegex(error, message):
            self.in_shard_map(lambda x: conv(x, W, **options))

    def test_axis_names_outside_shard_map(self):
        with self.assertRaisesRegex(ValueError, "Outside shard_map, leave axis_names out"):
            conv(X, W, axis_names="b")

    def test_a_stream_split_in_time(self):
        with self.assertRaisesRegex(ValueError, "padding='causal' on the whole clip"):
            self.in_shard_map(lambda x: jaxconv.causal_conv(x, W, axis_names="b")[0])

    def test_an_uneven_result_on_explicit_axes(self):
        with self.assertRaisesRegex(ValueError, "cannot share its axis 1 evenly"):
            conv(put(X, meshes.mesh("explicit"), None, "b"), W, padding=0)

    @parameterized.parameters(*JIT_MODES)
    def test_a_refusal_and_a_limit_are_not_lost(self, mode):
        x = put(X, meshes.mesh(mode), "a", "b")
        with self.assertRaisesRegex(NotImplementedError, "implementation='pallas' cannot run"):
            conv(x, W, implementation="pallas")
        error = jax.errors.JaxRuntimeError if mode == "automatic" else ValueError
        with self.assertRaisesRegex(error, r"workspace_limit=1 .*at least \d+ bytes"):
            np.asarray(conv(x, W, workspace_limit=1))


if __name__ == "__main__":
    absltest.main()
