"""Runs the command line in a temporary folder."""

import contextlib
import io
import json
import pathlib
import shlex
import tempfile
from unittest import mock

import harness

from jaxconv.cli import main
from jaxconv.sweep import runner
from jaxconv.sweep.worker import Worker

ROOT = pathlib.Path(__file__).parents[1]


class TestCase(harness.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.addCleanup(runner.forget)
        self.out = self.folder / "results.jsonl"

    def write(self, text):
        path = self.folder / "config.toml"
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return str(path)

    def run_cli(self, *arguments):
        """Runs cases in this process, which is quicker and lets a test plant faults."""
        printed = io.StringIO()
        with (
            contextlib.redirect_stdout(printed),
            contextlib.redirect_stderr(printed),
            mock.patch.object(
                Worker, "call", lambda _, function, *rest, **__: self.call(function, *rest)
            ),
        ):
            return main.main(["jaxconv", *map(str, arguments)]), printed.getvalue()

    def call(self, function, *arguments):
        return function(*arguments)

    def sweep(self, text, *flags):
        return self.run_cli("sweep", self.write(text), f"--out={self.out}", *flags)

    def records(self):
        return [json.loads(line) for line in self.out.read_text().splitlines()]


class InFolder(TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(contextlib.chdir(self.folder))

    def expect(self, status, pattern, command):
        actual, printed = self.run_cli(*shlex.split(command))
        self.assertRegex(printed, pattern or "^")
        self.assertEqual(actual, status, printed)
