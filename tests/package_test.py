"""What programs may rely on: the public names, and an import with no side effects."""

import dataclasses
import inspect
import pathlib
import subprocess
import sys

from absl.testing import absltest, parameterized

import jaxconv

ROOT = pathlib.Path(__file__).parents[1]
PINNED = ROOT / "tests/fixtures/public_api.txt"
IMPORT = """
import os, sys, jax

settings, environment = dict(jax.config.values), dict(os.environ)
{statement}
from jaxconv.jax_internals import Private

assert not Private.BACKENDS_ARE_INITIALIZED.get()(), "a backend started"
assert settings.items() <= jax.config.values.items(), "a setting changed"
assert environment == dict(os.environ), "the environment changed"
extras = "flax optax onnx torch matplotlib gfloat safetensors huggingface_hub PIL pytest".split()
assert not {{"jax.experimental.pallas", *extras}} & set(sys.modules), "a module was loaded"
"""


def signature(function):
    """Returns it without annotations, whose spelling depends on JAX's version."""
    parameters = []
    for each in inspect.signature(function).parameters.values():
        default = "<function>" if inspect.isfunction(each.default) else each.default
        default = "Numerics()" if default == jaxconv.Numerics() else default
        parameters.append(each.replace(annotation=each.empty, default=default))
    return str(inspect.Signature(parameters))


def lines_of(name, value):
    if inspect.ismodule(value):
        for member in sorted(value.__all__):
            yield from lines_of(f"{name}.{member}", getattr(value, member))
    elif inspect.isclass(value):
        yield name + signature(value.__init__)
        members = {
            member: each
            for base in value.__mro__[::-1]
            if base.__module__.startswith("jaxconv")
            for member, each in vars(base).items()
            if member == "__call__" or not member.startswith("_")
        }
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        for member in sorted(members.keys() - {field.name for field in fields}):
            yield from lines_of(f"{name}.{member}", getattr(value, member))
    else:
        yield name + (signature(value) if callable(value) else "")


def public_api():
    modules = (jaxconv, jaxconv.nnx, jaxconv.testing)
    return [line for module in modules for line in lines_of(module.__name__, module)]


def after(statement):
    script = IMPORT.format(statement=statement)
    return subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)


class PackageTest(parameterized.TestCase):
    def test_public_names_and_signatures(self):
        """A line of the file may gain an optional argument, but must lose nothing."""
        self.assertMultiLineEqual("\n".join(public_api()) + "\n", PINNED.read_text("utf-8"))

    def test_importing_has_no_side_effects(self):
        done = after("import jaxconv; jaxconv.testing.interpret_pallas")
        self.assertEqual(done.returncode, 0, done.stderr)

    def test_flax_is_optional(self):
        done = after(
            "import jaxconv; assert 'flax' not in sys.modules; "
            "sys.modules['flax'] = None; jaxconv.nnx"
        )
        self.assertRegex(done.stderr, r"ModuleNotFoundError: .*install 'jaxconv\[flax\]'")

    @parameterized.parameters(
        ("jax.numpy.ones(1)", "a backend started"),
        ("jax.config.update('jax_enable_x64', True)", "a setting changed"),
        ("import jax.experimental.pallas", "a module was loaded"),
    )
    def test_a_side_effect_fails_the_check(self, statement, message):
        self.assertIn(f"AssertionError: {message}", after(statement).stderr)


if __name__ == "__main__":
    absltest.main()
