"""The private JAX names that jaxconv uses exist, and only `jax_internals` mentions them."""

import contextlib
import pathlib
import re
import types
from unittest import mock

import jax
from absl.testing import absltest, parameterized
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxconv import jax_internals
from jaxconv.jax_internals import Private

ROOT = pathlib.Path(__file__).parents[1]
FOLDERS = ("jaxconv", "tests", "benchmarks", "examples")
EXEMPT = {ROOT / "jaxconv/jax_internals.py", ROOT / "tests/jax_internals_test.py"}
# It also finds a path in a string, such as an argument of `mock.patch`.
PRIVATE_MODULE = re.compile(r"\b(jax|jaxlib|flax)(\.\w+)*(\.| import (\w+, )*)_[a-z]")
ADVICE = f"JAX {re.escape(jax.__version__)} .*Upgrade jaxconv"


class NamesTest(parameterized.TestCase):
    @parameterized.named_parameters((name.name, name) for name in Private)
    def test_each_name_resolves(self, name):
        self.assertIsNotNone(name.get())

    def test_a_moved_attribute_is_named(self):
        from jax._src import xla_bridge

        with mock.patch.dict(vars(xla_bridge)):
            del xla_bridge.backends_are_initialized
            with self.assertRaisesRegex(ImportError, f"bridge.backends_are_initialized.*{ADVICE}"):
                Private.BACKENDS_ARE_INITIALIZED.get()

    def test_a_moved_module_is_named(self):
        moved = types.SimpleNamespace(value="jax._src.moved.function")
        with self.assertRaisesRegex(ImportError, f"jax._src.moved.function.*{ADVICE}"):
            Private.get(moved)

    def test_a_moved_field_is_named(self):
        with self.assertRaisesRegex(ImportError, ADVICE) as caught:
            jax_internals.is_exporting(object())
        self.assertIn("module_context", str(caught.exception))

    def test_a_patch_is_undone(self):
        original = Private.RUN_WARPGROUP.get()
        with contextlib.ExitStack() as undo:
            Private.RUN_WARPGROUP.patch(print, undo)
            self.assertIs(Private.RUN_WARPGROUP.get(), print)
        self.assertIs(Private.RUN_WARPGROUP.get(), original)


class FieldsTest(absltest.TestCase):
    """`kernel_test.InterpreterTest` covers the functions that read the interpreter's objects."""

    def setUp(self):
        super().setUp()
        self.mesh = jax.make_mesh((1,), ("a",), devices=jax.devices("cpu")[:1])

    def test_lowering_context(self):
        primitive, seen = Primitive("probe"), []
        primitive.def_abstract_eval(lambda x: x)

        def lower(context, x):
            copy = jax_internals.with_devices(context, tuple(self.mesh.devices))
            seen.append(
                (
                    jax_internals.is_exporting(context),
                    jax_internals.has_ordered_effects(context),
                    jax_internals.partitioned_devices(copy),
                )
            )
            return [x]

        mlir.register_lowering(primitive, lower)
        function = jax.jit(lambda x: primitive.bind(x))
        function.lower(1.0)
        jax.export.export(function)(1.0)
        self.assertEqual(seen, [(False, False, 1), (True, False, 1)])

    def test_device_tiles(self):
        mesh = jax.sharding.AbstractMesh((2,), ("a",))
        split, whole = (
            jax.ShapeDtypeStruct((4, 4), "float32", sharding=jax.NamedSharding(mesh, spec))
            for spec in (jax.P(None, "a"), jax.P())
        )
        self.assertEqual(list(map(list, jax_internals.device_tiles(split))), [[1, 2], [0, 1]])
        self.assertIsNone(jax_internals.device_tiles(whole))

    def test_varying_axes(self):
        @jax.shard_map(mesh=self.mesh, in_specs=jax.P("a"), out_specs=jax.P("a"))
        def function(x):
            self.assertEqual(jax_internals.varying_axes(jax.typeof(x)), {"a"})
            return x

        function(jax.device_put(jax.numpy.ones(2), jax.NamedSharding(self.mesh, jax.P("a"))))

    def test_bind(self):
        (equation,) = jax.make_jaxpr(lambda x: jax.lax.integer_pow(x, 3))(2.0).eqns
        self.assertEqual(jax_internals.bind(equation.primitive, [2.0], equation.params), 8)


class SourcesTest(parameterized.TestCase):
    def test_no_other_file_uses_a_private_module(self):
        paths = {path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")}
        found = {path for path in paths if PRIVATE_MODULE.search(path.read_text("utf-8"))}
        self.assertEqual(found, EXEMPT)

    @parameterized.parameters(
        "import jax._src.core",
        "from jax._src import core",
        "from jax import lax, _src",
        "mock.patch('jax._src.core.Tracer')",
    )
    def test_a_use_fails_the_check(self, line):
        self.assertRegex(line, PRIVATE_MODULE)

    def test_it_imports_nothing_from_jaxconv(self):
        source = pathlib.Path(jax_internals.__file__).read_text("utf-8")
        self.assertNotRegex(source, r"(?m)^\s*(from|import) (jaxconv|\.)")


if __name__ == "__main__":
    absltest.main()
