"""`jaxconv.lax` against `lax`, on random signatures and dyadic data."""

import functools
import inspect
import random

import harness
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from flax import linen, nnx
from jax import lax

import jaxconv
from jaxconv import Numerics

SEEDS, PER_SEED = 50, 10
TYPES = [
    *[("float32", None)] * 6,
    ("bfloat16", None),
    ("bfloat16", "float32"),
    ("float16", "float32"),
    ("complex64", None),
    ("int8", "int32"),
]


def shuffled(rng, sizes):
    """Returns the sizes in a random order, or as they are, and the new place of each."""
    places = rng.sample(range(len(sizes)), len(sizes)) if rng.random() < 0.7 else range(len(sizes))
    return tuple(sizes[places.index(i)] for i in range(len(sizes))), tuple(places)


def random_convolution(rng):
    rank = rng.choice([0, 1, 1, 1, 2, 2, 2, 3, 4])
    draw = lambda *choices: tuple(rng.choices(choices, k=rank))  # noqa: E731
    features, batches = rng.choice([(1, 1), (1, 1), (2, 1), (3, 1), (1, 2)])
    inputs, outputs, batch = (rng.randint(1, 2) for _ in range(3))
    sizes, kernel = draw(3, 4, 5, 6)[:rank], draw(1, 2, 3) if rank < 3 else draw(1, 2)
    if rank == 2 and rng.random() < 0.3:  # The shape of a weight gradient.
        sizes, kernel = draw(9, 10, 11), draw(8, 9)
    lhs, lhs_spec = shuffled(rng, (batch * batches, inputs * features, *sizes))
    rhs, rhs_spec = shuffled(rng, (outputs * features * batches, inputs, *kernel))
    arguments = {
        "window_strides": draw(1, 1, 2, 3),
        "padding": rng.choice(["SAME", "VALID", "SAME_LOWER"]),
        "rhs_dilation": draw(1, 1, 1, 2),
        "dimension_numbers": lax.ConvDimensionNumbers(lhs_spec, rhs_spec, shuffled(rng, lhs)[1]),
        "feature_group_count": features,
        "batch_group_count": batches,
    }
    if rng.random() < 0.6:
        arguments["padding"] = tuple(zip(draw(-1, 0, 1, 2, 3), draw(-1, 0, 1, 2), strict=True))
        arguments["lhs_dilation"] = rng.choice([None, draw(1, 2, 3)])
    return "conv_general_dilated", lhs, rhs, arguments


def random_dot(rng):
    summed, batch, left, right = (rng.choices([1, 2, 3, 4], k=rng.randint(0, 2)) for _ in range(4))
    (lhs, at_lhs), (rhs, at_rhs) = (shuffled(rng, (*summed, *batch, *own)) for own in (left, right))
    parts = slice(len(summed)), slice(len(summed), len(summed) + len(batch))
    return "dot_general", lhs, rhs, {"dimension_numbers": [(at_lhs[p], at_rhs[p]) for p in parts]}


def values(rng, shape, dtype):
    parts = np.random.default_rng(rng.getrandbits(32)).integers(-2, 3, (2, *shape))
    return (parts[0] + 1j * parts[1] if dtype == "complex64" else parts[0]).astype(dtype)


def with_gradients(function, lhs, rhs, cotangent):
    if lhs.dtype == "int8":
        return [function(lhs, rhs)]
    y, pullback = jax.vjp(function, lhs, rhs)
    return [y, *pullback(cotangent)]


def widened(function, dtype):
    """`lax` has no gradient for some mixed types. These sums are exact, so float32 gives theirs."""

    def call(lhs, rhs):
        if lhs.dtype.itemsize > 2 or lhs.dtype == "int8":
            return function(lhs, rhs)
        wide = lhs.astype("float32"), rhs.astype("float32")
        return function(*wide, preferred_element_type=None).astype(dtype)

    return call


class DifferentialTest(harness.TracingTestCase):
    @parameterized.parameters(range(SEEDS))
    @harness.sampled(50)
    def test_random_signatures(self, seed):
        rng, cases = random.Random(seed), []
        for _ in range(PER_SEED):
            name, lhs, rhs, arguments = (random_convolution if rng.random() < 0.8 else random_dot)(
                rng
            )
            dtype, preferred = rng.choice(TYPES)
            arguments |= {"preferred_element_type": preferred}
            arguments |= {"precision": rng.choice([None, "highest", lax.Precision.DEFAULT])}
            ours, theirs = (
                functools.partial(getattr(m, name), **arguments) for m in (jaxconv.lax, lax)
            )
            arrays = [values(rng, shape, dtype) for shape in (lhs, rhs)]
            y = jax.eval_shape(theirs, *arrays)
            arrays.append(values(rng, y.shape, y.dtype))
            cases.append((ours, widened(theirs, y.dtype), arrays))

        def results(side):  # One program for them all compiles faster.
            run = jax.jit(
                lambda every: [
                    with_gradients(c[side], *a) for c, a in zip(cases, every, strict=True)
                ]
            )
            return run([case[2] for case in cases])

        for case, found, expected in zip(cases, results(0), results(1), strict=True):
            for a, b in zip(found, expected, strict=True):
                np.testing.assert_array_equal(
                    a, b, f"{case[0]} {jax.tree.map(np.shape, case[2])}", strict=True
                )

    @parameterized.product(spacing=[1, 2], stride=[1, 2], groups=[1, 2])
    @harness.sampled(4)
    def test_the_backward_pass_of_lax(self, spacing, stride, groups):
        def loss(x, w):
            steps, numbers = [(n, n) for n in (stride, spacing)], ("NHWC", "HWIO", "NHWC")
            y = lax.conv_general_dilated(
                x, w, steps[0], [(1, 2)] * 2, steps[1], None, numbers, groups
            )
            return (y * y).sum()

        rng, gradient = random.Random(0), jax.grad(loss, (0, 1))
        arrays = [
            values(rng, shape, "float32") for shape in ((2, 18, 19, 4), (3, 2, 4 // groups, 6))
        ]
        jax.tree.map(
            self.assert_values, jaxconv.with_numerics(gradient)(*arrays), gradient(*arrays)
        )


class InterfaceTest(harness.TracingTestCase):
    @parameterized.parameters(jaxconv.lax.__all__)
    def test_signatures_begin_with_those_of_lax(self, name):
        ours, theirs = (
            [
                (p.name, p.kind, p.default)
                for p in inspect.signature(getattr(m, name)).parameters.values()
            ]
            for m in (jaxconv.lax, lax)
        )
        self.assertEqual(ours[: len(theirs)], theirs)

    def test_a_reduction_order_is_refused(self):
        a, numbers = np.ones(2, "float32"), (((0,), (0,)), ((), ()))
        with self.assertRaisesRegex(NotImplementedError, "reduction_order='any'.*'sequential'"):
            jaxconv.lax.dot_general(a, a, numbers, reduction_order="any")

    @parameterized.parameters(
        {"padding": "SAME", "lhs_dilation": (2,)},
        {"padding": "FULL"},
        {"feature_group_count": 2},
        {"window_strides": (1, 1)},
        {"rhs": np.ones((1, 2, 3), "float16")},
        {"preferred_element_type": "int8"},
        {"precision": "some"},
    )
    def test_errors_are_those_of_lax(self, **changes):
        arguments = {"lhs": jnp.ones((1, 2, 5)), "rhs": jnp.ones((1, 2, 3))}
        arguments |= {"window_strides": (1,), "padding": "VALID"} | changes
        with self.assertRaises(Exception) as theirs:
            lax.conv_general_dilated(**arguments)
        with self.assertRaises(type(theirs.exception)) as ours:
            jaxconv.lax.conv_general_dilated(**arguments)
        self.assertEqual(str(ours.exception), str(theirs.exception))

    def test_numerics_and_precision_round_the_operands(self):
        x = np.float32([1 + 2**-10])
        dot = functools.partial(jaxconv.lax.dot_general, x, x, (((0,), (0,)), ((), ())))
        self.assertEqual(dot(), (1 + 2**-10) ** 2)
        self.assertEqual(dot(numerics=Numerics(operands="bfloat16")), 1)
        self.assertEqual(dot(precision="BF16_BF16_F32"), 1)
        self.assertEqual(dot(numerics=Numerics(out_dtype="float16")).dtype, "float16")

    @parameterized.parameters(
        ("int8", {"numerics": Numerics(operands="float16")}, "integer sums"),
        ("complex64", {"numerics": Numerics(accumulate="exact")}, "no complex numbers"),
        ("float32", {"implementation": "pallas"}, "'pallas' has no dot"),
    )
    def test_options_that_do_not_apply(self, dtype, options, message):
        x = np.ones(2, dtype)
        with self.assertRaisesRegex(NotImplementedError, message):
            jaxconv.lax.dot_general(x, x, (((0,), (0,)), ((), ())), **options)

    def test_as_the_hooks_of_flax(self):
        x, ours = harness.normal((2, 6, 6, 3)), jaxconv.lax
        conv, dot = (
            {"conv_general_dilated": ours.conv_general_dilated},
            {"dot_general": ours.dot_general},
        )
        for layer, sizes, hook in ((nnx.Conv, (3, 4, (3, 3)), conv), (nnx.Linear, (3, 4), dot)):
            found, expected = (layer(*sizes, **each, rngs=nnx.Rngs(0))(x) for each in (hook, {}))
            np.testing.assert_allclose(found, expected, atol=1e-5)
        for layer, sizes, hook in ((linen.Conv, (4, (3, 3)), conv), (linen.Dense, (4,), dot)):
            variables = layer(*sizes, **hook).init(jax.random.key(0), x)
            found, expected = (layer(*sizes, **each).apply(variables, x) for each in (hook, {}))
            np.testing.assert_allclose(found, expected, atol=1e-5)


if __name__ == "__main__":
    absltest.main()
