"""Finds the commands in a script, a log or a list of shapes, and the tool that each is for."""

import dataclasses
import re
from collections.abc import Iterator
from typing import Literal

from jaxconv.importers import shell
from jaxconv.importers.imported import Refused

type Tool = Literal["miopen", "miopen_log", "benchdnn", "batch", "verbose"]

_CONV_DRIVER = r"(?:conv|CB?AInfer)\w*"
_DESCRIPTOR = r"(?:(?<![a-z])[io]c\d+\S*?(?:[io]c|k[dhw])\d|\dx\d+:\d+x\d)"
_BENCHDNN_DRIVER = r"--(?:conv|deconv|matmul|ip)(?!\S)"
# What comes just before a command's own words. Where several match, the earliest is taken.
_STARTS: dict[Tool, re.Pattern[str]] = {
    "verbose": re.compile(r"(?:onednn|dnnl|mkldnn)_verbose,"),
    "miopen_log": re.compile(r"Command \[\w*\] \S*MIOpenDriver(?:\.exe)? "),
    "miopen": re.compile(
        rf"""MIOpenDriver(?:\.exe)?["':]? (?={_CONV_DRIVER}|(?:\w+ )?-(?!-version|-help|h))"""
        rf"""|(?:^|\$\S+ )(?={_CONV_DRIVER} -)"""
    ),
    "benchdnn": re.compile(
        rf"""benchdnn(?:\.exe)?["']? (?=-|\S*{_DESCRIPTOR})|__REPRO: """
        rf"|[ ,](?=(?:--\S+ )*{_BENCHDNN_DRIVER}.*(?:{_DESCRIPTOR}|--batch=))"
    ),
}
_BATCH_LINE = re.compile(
    rf"--[\w-]+=|--reset|{_BENCHDNN_DRIVER}|(?=(?:g|mb|[io][cdhw]|)\d)[\w:]*?{_DESCRIPTOR}"
)
_MIOPEN_ARGUMENTS = re.compile(rf"(?<![\w-]){_CONV_DRIVER} --?[^\s=]+ \S*\d")
_PART_OF_A_PROBLEM = re.compile(
    rf"{_MIOPEN_ARGUMENTS.pattern}|{_DESCRIPTOR}|,(?:(?:de)?convolution|matmul|inner_product),"
)
_FLAGS_OF_A_PROBLEM = re.compile(
    r"^--?[^\s-]| -(?:n|-batchsize) \d|(?: -(?:[ckHWyx]|-in_\w+|-fil_\w|-out_channels) \d.*){2}"
    rf"|MIOpenDriver.* -\w \S|^{_CONV_DRIVER} [^\s=]+ \d|--batch=\D| --(?:(?:de)?conv|matmul) "
)


@dataclasses.dataclass(frozen=True)
class Command:
    """One command's words, without the program's name.

    Attributes:
      tool: "miopen_log" is a command that MIOpen logged. "batch" is a line of a benchdnn batch
        file, which keeps the options of the lines above. The words of "verbose" are its fields.
    """

    where: str
    tool: Tool
    words: tuple[str, ...]


def are_in(text: str) -> bool:
    """Returns whether any line is another tool's problem, or looks like one."""
    return any(
        _start(line)
        or _PART_OF_A_PROBLEM.search(line)
        or re.search(r"(?:^|[\s_\d])[io]c\d|--batch=", shell.without_comment(line))
        for _, line in shell.lines(text)
    )


def find(text: str) -> Iterator[Command | Refused]:
    """Yields every command, and refuses each other line that looks like a problem."""
    lines = list(shell.lines(text))
    # A batch file holds nothing else, so none of its lines is passed over.
    is_batch_file = not any(_start(line) for _, line in lines)
    for number, line in lines:
        where = f"line {number}"
        if is_batch_file and not _MIOPEN_ARGUMENTS.search(shell.without_comment(line)):
            yield Command(where, "batch", batch_words(line))
        else:
            yield from _in_line(where, line)


def batch_words(line: str) -> tuple[str, ...]:
    """Returns the words of a batch file's line, in which quotes have no special meaning."""
    return tuple(shell.without_comment(line).split())


def _start(line: str) -> tuple[Tool, re.Match[str]] | None:
    """Returns the first tool that a line names, and where."""
    if _BATCH_LINE.match(line):
        return None
    found = ((tool, match) for tool, start in _STARTS.items() if (match := start.search(line)))
    return min(found, key=lambda each: each[1].start(), default=None)


def _in_line(where: str, line: str) -> Iterator[Command | Refused]:
    pending = [line]
    while pending:
        text = pending.pop(0)
        if _BATCH_LINE.match(text):
            yield Command(where, "batch", batch_words(text))
        elif start := _start(text):
            tool, match = start
            if _PART_OF_A_PROBLEM.search(text, 0, match.start()):
                yield _unknown(where, text)
            try:
                words, others = _words(tool, text, match)
            except ValueError as error:
                yield Refused(where, str(error))
            else:
                yield Command(where, tool, tuple(words))
                pending[:0] = filter(None, others)
        elif _PART_OF_A_PROBLEM.search(text) or _FLAGS_OF_A_PROBLEM.search(text):
            yield _unknown(where, text)


def _words(tool: Tool, line: str, start: re.Match[str]) -> tuple[list[str], list[str]]:
    """Returns a command's words, and the text of any others on its line."""
    if tool == "verbose":  # Two threads may write on one line.
        rest = line[start.end() :]
        end = following[1].start() if (following := _start(rest)) else len(rest)
        return rest[:end].split(","), [rest[end:]]
    if start[0] == ",":  # In benchdnn's performance report, the command is one column.
        return line[start.end() :].partition(",")[0].split(), []
    return shell.command(line, start.end())


def _unknown(where: str, text: str) -> Refused:
    return Refused(
        where,
        f"{text[:60]!r} is no MIOpenDriver command, benchdnn command or ONEDNN_VERBOSE line, but "
        "looks like a problem; correct it, or start it with #.",
    )
