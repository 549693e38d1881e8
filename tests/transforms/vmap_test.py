"""Under `vmap`, results are each item's, and a shared array's gradient is one sum."""

import itertools

import harness
import jax
import jax.numpy as jnp
import meshes
import numpy as np
from absl.testing import absltest, parameterized

import jaxconv
from jaxconv import Norm, Numerics
from jaxconv.testing import oracle

EXACT = Numerics(accumulate="exact")
CANCELLING = np.float32([1e30, 1, -1e30])


def subsets(names):
    return [each for n in range(1, len(names) + 1) for each in itertools.combinations(names, n)]


def mapped_over(function, arrays, names, size):
    """Returns the function under `vmap`, and its arrays, with `size` copies of those in `names`."""
    axes = {name: 0 if name in names else None for name in arrays}
    return jax.vmap(function, (axes,)), {
        name: jnp.stack([each] * size) if name in names else each for name, each in arrays.items()
    }


def stream(arrays, **options):
    return jaxconv.causal_conv(**arrays, **options)[0]


def einsum(arrays, **options):
    return jaxconv.contract("nik,tko->nio", **arrays, **options)


def ones(dtype="float32", **shapes):
    return {name: jnp.ones(shape, dtype) for name, shape in shapes.items()}


ONE = (1, 1, 1)
SMALLEST = {
    "conv": (
        lambda arrays, **options: jaxconv.conv(**arrays, **options),
        {"x": ONE, "w": ONE, "bias": (1,), "residual": ONE},
    ),
    "conv_transpose": (
        lambda arrays, **options: jaxconv.conv_transpose(**arrays, **options),
        {"x": ONE, "w": ONE, "bias": (1,)},
    ),
    "causal_conv": (stream, {"x": ONE, "w": (2, 1, 1), "history": ONE}),
    "contract": (einsum, {"a": ONE, "b": ONE, "c": ONE, "alpha": (), "beta": ()}),
}
# Each array is mapped alone, and is shared alone.
PARTLY_MAPPED = [
    (op, names)
    for op, (_, shapes) in SMALLEST.items()
    for names in subsets(shapes)
    if len(names) in (1, len(shapes) - 1)
]


class SharedGradientTest(harness.TracingTestCase):
    @parameterized.parameters(PARTLY_MAPPED)
    @harness.sampled(8)
    def test_is_exact_in_exact_mode(self, op, names):
        function, shapes = SMALLEST[op]
        call, arrays = mapped_over(lambda a: function(a, numerics=EXACT), ones(**shapes), names, 3)

        @jax.jit
        def shared_gradients(arrays, cotangent):
            (found,) = jax.vjp(call, arrays)[1](cotangent)
            return {name: found[name] for name in found.keys() - {*names}}

        for name, gradient in shared_gradients(arrays, CANCELLING.reshape(3, *ONE)).items():
            self.assert_values(gradient, np.ones(shapes[name]))

    @parameterized.parameters(PARTLY_MAPPED)
    @harness.sampled(16)
    def test_is_not_summed_in_bfloat16(self, op, names):
        function, shapes = SMALLEST[op]
        call, arrays = mapped_over(function, ones("bfloat16", **shapes), names, 1024)
        found = jax.jit(jax.grad(lambda a: call(a).astype("float32").sum()))(arrays)
        for name, gradient in found.items():
            self.assert_values(gradient, np.full(gradient.shape, 1 if name in names else 1024))

    @harness.exhaustive
    def test_under_two_vmaps_that_map_different_arrays(self):
        def call(w, residual, xs, biases):
            one = lambda x, b: jaxconv.conv(x, w, b, residual=residual, numerics=EXACT)  # noqa: E731
            return jax.vmap(jax.vmap(one, (0, None)), (None, 0))(xs, biases)

        cotangent = np.float32([[1e30, 1], [1, -1e30]]).reshape(2, 2, *ONE)
        arrays = jnp.ones(ONE), jnp.ones(ONE), jnp.ones((2, *ONE)), jnp.ones((2, 1))
        dw, dresidual, *_ = jax.vjp(call, *arrays)[1](cotangent)
        self.assert_values(jnp.stack([dw, dresidual]).ravel(), [2, 2])

    @parameterized.parameters(("x", "bias"), ("w",), ("bias",))
    @harness.sampled(3)
    def test_on_explicit_mesh_axes(self, *names):
        function, shapes = SMALLEST["conv"]
        one = ones("bfloat16", **shapes | {"x": (2, 1, 1), "residual": (2, 1, 1)})
        call, arrays = mapped_over(function, one, names, 600)
        gradient = jax.jit(jax.grad(lambda a: call(a).astype("float32").sum()))
        expected = gradient(arrays)
        with jax.set_mesh(meshes.mesh("explicit", (2, 2))):
            for name, array in arrays.items():
                entries = ["a"] * (name in names) + ["b"] * (name in ("x", "residual"))
                arrays[name] = jax.device_put(array, jax.P(*entries))
            found = gradient(arrays)
        jax.tree.map(self.assert_values, found, expected)

    def test_with_a_key_for_each_item(self):
        numerics = Numerics(rounding="stochastic")
        x, keys = jnp.ones(ONE, "bfloat16"), jax.random.split(jax.random.key(0), 1024)

        def loss(w):
            each = jax.vmap(lambda key: jaxconv.conv(x, w, numerics=numerics, key=key))
            return each(keys).astype("float32").sum()

        self.assertEqual(jax.grad(loss)(x).item(), 1024)

    @parameterized.parameters("x", "gamma")
    @harness.sampled(2)
    def test_of_a_norm(self, mapped):
        def norms(a):
            fused = jaxconv.conv(a["x"], a["w"], norm=Norm(a["gamma"], eps=1.0))
            return jaxconv.rms_norm(a["x"], a["gamma"], eps=1.0) + fused

        one = ones("bfloat16", x=ONE, w=ONE, gamma=(1,))
        call, arrays = mapped_over(norms, one, [mapped], 1024)
        found = jax.grad(lambda a: call(a).astype("float32").sum())(arrays)
        each = jax.grad(lambda a: norms(a).astype("float32").sum())(one)
        for name in one.keys() - {mapped}:
            self.assert_values(found[name], 1024 * each[name])


class MergingTest(harness.TracingTestCase):
    @harness.cross(
        [{"op": "conv"}, {"op": "conv_transpose"}],
        names=[("w",), ("x", "w"), ("w", "bias"), ("x", "bias")],
        layout=["channels_last", "channels_first"],
        implementation=[None, "xla"],
    )
    @harness.sampled(8)
    def test_grouped_items_match_the_oracle(self, op, names, layout, implementation):
        is_last = layout == "channels_last"
        w = (3, 2, 6) if is_last else (6, 2, 3) if op == "conv" else (4, 3, 3)
        shapes = {"x": (2, 5, 4) if is_last else (2, 4, 5), "w": w, "bias": (6,)}
        arrays = {
            name: harness.dyadic((3, *shape) if name in names else shape, "float32")
            for name, shape in shapes.items()
        }
        options = {"stride": 2, "padding": 1, "groups": 2, "layout": layout, "activation": "relu"}
        call = jax.vmap(
            lambda a: getattr(jaxconv, op)(**a, **options, implementation=implementation),
            ({name: 0 if name in names else None for name in arrays},),
        )
        y, pullback = jax.vjp(call, arrays)
        cotangent = harness.dyadic(y.shape, "float32", seed=1)
        items = [{n: a[i] if n in names else a for n, a in arrays.items()} for i in range(3)]
        self.assert_values(y, [oracle.conv(**item, **options, op=op) for item in items])
        each = [
            oracle.conv_gradients(g, **item, **options, op=op)
            for g, item in zip(cotangent, items, strict=True)
        ]
        for name, gradient in pullback(cotangent)[0].items():
            expected = np.stack([own[name] for own in each])
            self.assert_values(gradient, expected if name in names else expected.sum(0))

    @parameterized.parameters(subsets(["x", "w", "bias"]))
    def test_there_is_no_loop(self, *names):
        arrays = ones(x=(1, 4, 2), w=(3, 2, 2), bias=(2,))
        call, arrays = mapped_over(lambda a: jaxconv.conv(**a, activation="silu"), arrays, names, 5)
        program = jax.jit(jax.value_and_grad(lambda a: call(a).sum())).lower(arrays).as_text()
        self.assertNotIn("stablehlo.while", program)

    def test_each_item_has_its_own_random_bits(self):
        numerics = Numerics(round_result="float8_e4m3fn", rounding="stochastic")
        x, w, keys = jnp.full((1, 50, 1), 1.06), jnp.ones(ONE), jax.random.split(jax.random.key(0))
        for call in (
            lambda key: jaxconv.conv(x, w, numerics=numerics, key=key),
            lambda key: einsum({"a": x, "b": w}, numerics=numerics, key=key),
        ):
            self.assert_bitwise(jax.vmap(call)(keys), jnp.stack([call(key) for key in keys]))


if __name__ == "__main__":
    absltest.main()
