"""The examples in the README and the manual run, and imports go the way that it says."""

import ast
import pathlib
import re
import tempfile

import harness
from absl.testing import absltest, parameterized

from jaxconv.sweep import config

ROOT = pathlib.Path(__file__).parents[1]


def blocks(language):
    return [
        (f"{page.stem} {number}", code)
        for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
        for number, code in enumerate(
            re.findall(f"```{language}\n(.*?)```", page.read_text("utf-8"), re.S)
        )
    ]


class DocsTest(harness.TestCase):
    @parameterized.named_parameters(blocks("python"))
    def test_example_and_its_assertions(self, code):
        exec(code, {})

    @parameterized.named_parameters(blocks("toml"))
    def test_config(self, text):
        path = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "example.toml")
        path.write_text(text)
        self.assertLen(config.load(str(path)), 4)

    def test_imports_go_one_way(self):
        order = re.findall(
            r"^\| `(\w+)/`", (ROOT / "docs/architecture.md").read_text("utf-8"), re.M
        )
        for path in ROOT.glob("jaxconv/*/*.py"):
            for node in ast.walk(ast.parse(path.read_text("utf-8"))):
                if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxconv."):
                    self.assertIn(
                        node.module.split(".")[1], order[order.index(path.parent.name) :], path
                    )


if __name__ == "__main__":
    absltest.main()
