"""The examples in the README and the manual run, and imports go the way that it says."""

import ast
import collections
import pathlib
import re
import tempfile

import harness
from absl.testing import absltest, parameterized

from jaxconv.sweep import config

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    return [
        (f"{page.stem} {number}", code)
        for page in PAGES
        for number, code in enumerate(
            re.findall(f"```{language}\n(.*?)```", page.read_text("utf-8"), re.S)
        )
    ]


def prose(page):
    return re.sub("```.*?```", "", page.read_text("utf-8"), flags=re.S)


def imported_packages(node, order):
    """`import jaxconv` alone gives the public functions, which are in `ops`."""
    if not isinstance(node, ast.Import | ast.ImportFrom):
        return []
    prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
    names = [f"{prefix}{each.name}.".split(".") for each in node.names]
    return [
        second if second in order else "ops" for first, second, *_ in names if first == "jaxconv"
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
            r"^\| `(\w+)(?:/|\.py)`", (ROOT / "docs/architecture.md").read_text("utf-8"), re.M
        )
        for path in ROOT.glob("jaxconv/**/[!_]*.py"):
            own = path.relative_to(ROOT / "jaxconv").parts[0].removesuffix(".py")
            for node in ast.walk(ast.parse(path.read_text("utf-8"))):
                for package in imported_packages(node, order):
                    self.assertIn(package, order[order.index(own) :], path)

    def test_no_folder_is_crowded(self):
        paths = (path for top in ("jaxconv", "tests") for path in (ROOT / top).rglob("*.py"))
        ((folder, count),) = collections.Counter(path.parent for path in paths).most_common(1)
        self.assertLessEqual(count, 20, folder)

    def test_links_lead_somewhere(self):
        for page in PAGES:
            for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
                target = page.parent / file if file else page
                self.assertTrue(target.exists(), (page, file))
                if anchor:
                    headings = re.findall(r"^#+ (.*)", prose(target).lower(), re.M)
                    slugs = [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
                    self.assertIn(anchor, slugs, (page, file))


if __name__ == "__main__":
    absltest.main()
