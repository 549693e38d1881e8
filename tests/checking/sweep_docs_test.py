"""The manual's tables list every config key, flag and stored field, and none that is gone."""

import dataclasses
import pathlib
import re
import typing

from absl.testing import absltest, parameterized

from benchmarks.verdicts.planted import FAULTS
from jaxconv.check import data, expectation
from jaxconv.check.dumps import Dump
from jaxconv.check.problems import KINDS
from jaxconv.cli import main
from jaxconv.dispatch import records
from jaxconv.spec.numerics import Numerics
from jaxconv.sweep import config, results

DOCS = pathlib.Path(__file__).parents[2] / "docs"
PARSERS = main.build_parsers()[1]


def section(page, heading):
    """Up to the next heading."""
    text = (DOCS / f"{page}.md").read_text("utf-8")
    return re.split(r"(?m)^#+ ", re.split(rf"(?m)^#+ {re.escape(heading)}\n", text)[1])[0]


def rows(text, title):
    """The cells of the table whose first column has this title."""
    table = re.search(rf"(?m)^\| {title} \|.*\n.*\n((?:\|.*\n)+)", text)[1]
    return [line.strip("| ").split(" | ") for line in table.splitlines()]


def names(text):
    """The word that each code span starts with."""
    spans = re.findall("`([^`]+)`", text)
    return {word[1] for span in spans if (word := re.match(r"(?:--|\[\[)?([\w-]+)", span))}


def listed(text, title):
    return names(" ".join(row[0] for row in rows(text, title)))


def fields(kind):
    return {field.name for field in dataclasses.fields(kind)}


def keys(heading):
    return {*KINDS[heading].config_keys()} | ({"problem"} if heading == "case" else set())


def flags_of(command):
    return PARSERS[command].flags.keys() - {"h", "help"}


class ManualTest(parameterized.TestCase):
    @parameterized.parameters(*KINDS)
    def test_keys(self, heading):
        own_sections = {"case": "Configs", "rms_norm": "Norms", "contraction": "Contractions"}
        base, changes = "Configs", "Streams, transposed layers and im2col"
        if heading == "group_norm":
            base = changes = "Norms"
        documented = listed(section("sweeps", own_sections.get(heading, base)), "Key")
        if heading not in own_sections:
            table = rows(section("sweeps", changes), "Table")
            (row,) = (row for row in table if names(row[0]) == {heading})
            adds, lacks = " ".join(row[1:-1]), row[-1]
            documented = documented - names(lacks) | names(adds)
        self.assertEqual(documented, keys(heading))

    @parameterized.parameters(("rms_norm", "Norms"), ("contraction", "Contractions"))
    def test_the_values_that_a_kind_of_case_takes(self, heading, title):
        kind, values = KINDS[heading], dict(rows(section("sweeps", title), "Key"))
        self.assertEqual(names(values["`checks`"]), {*kind.CHECKS})
        self.assertEqual(names(values["`implementations`"]), {*kind.IMPLEMENTATIONS})

    def test_checks_and_patterns(self):
        checks = {check for kind in KINDS.values() for check in kind.CHECKS}
        self.assertEqual(listed(section("sweeps", "Configs"), "Check"), checks)
        self.assertEqual(
            listed(section("sweeps", "Data"), "Pattern"), {*data.PATTERNS, data.EXACT_SUMS}
        )

    @parameterized.parameters(("sweep", "sweeps", "Sweeps"), ("tune", "tuning", "Tuning"))
    def test_flags(self, command, page, heading):
        self.assertEqual(listed(section(page, heading), "Flag"), flags_of(command))

    @parameterized.parameters("verify", "generate")
    def test_the_flags_of_a_command_that_takes_a_problem(self, command):
        from_keys = {*PARSERS[command].get_default("keys")}
        own = listed(section("validation", f"`{command}`"), "Flag")
        self.assertEqual(own, flags_of(command) - from_keys)
        left_out = re.search(r"have no such flag:([^.]+)", section("validation", "`verify`"))[1]
        every_key = fields(Numerics).union(*map(keys, KINDS))
        self.assertEqual(from_keys, every_key - names(left_out) - own)

    def test_the_flags_of_search(self):
        own = listed(section("search", "Searching for a failing shape"), "Flag")
        self.assertEqual(own, flags_of("search") - {*PARSERS["search"].get_default("keys")})

    def test_tests_and_causes(self):
        tests = typing.get_args(expectation.TestName.__value__)
        self.assertEqual(listed(section("verdicts", "The tests"), "Test"), {*tests})
        causes = {cause for fault in FAULTS.values() for cause in fault.CAUSES}
        self.assertContainsSubset(causes, re.findall("`([^`]+)`", section("verdicts", "Diagnosis")))

    def test_the_options_of_a_file(self):
        options = listed(section("validation", "Files"), "Option")
        self.assertEqual(options, fields(Dump) - {"path", "role"})

    def test_stored_fields(self):
        record = results.record(config.load("quick")[0], "xla", results.Outcome("pass"), {})
        self.assertEqual(
            listed(section("sweeps", "Results"), "Field"), {"format", "version", *record}
        )
        tuning = {"format", "version", *fields(records.Record)}
        self.assertEqual(listed(section("tuning", "Records"), "Field"), tuning)


if __name__ == "__main__":
    absltest.main()
