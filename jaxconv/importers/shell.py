"""Splits pasted text into lines, and a line into a command's words."""

import re
import shlex
from collections.abc import Iterator

_OPERATORS = "|&;<>"
_COMMENT = re.compile(r"(?:^|\s)#.*")
# A terminal's colours, a zero-width space, and the BOM of each file that was joined to another.
_INVISIBLE = re.compile("\x1b\\[[0-9;]*[mK]|[\u200b\ufeff]")
# Word processors turn - and -- into one dash, and straight quotes into curly ones.
_DASH = re.compile("(?<!\\S)[\u2010-\u2015\u2212]-?(?=([a-z][a-z_-])?)")
_CURLY_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
_QUOTED = re.compile(r"""(["'`])((?:(?!\1).)+)\1,?(?: #.*)?""")
# benchdnn continues a list or a descriptor after one of these. MIOpenDriver has a flag -_.
_OPEN_WORD = re.compile(r"(?:[,+]|[^-]_)$")


def without_comment(line: str) -> str:
    """Returns a line up to its first word that starts with #. MIOpenDriver has a flag -#."""
    return _COMMENT.sub("", line)


def _as_typed(line: str) -> str:
    line = " ".join(_INVISIBLE.sub("", line).split())
    if line.isascii():
        return line
    return _DASH.sub(lambda dash: "--" if dash[1] else "-", line).translate(_CURLY_QUOTES)


def lines(text: str) -> Iterator[tuple[int, str]]:
    """Yields each line that is not blank or a comment, with those that a backslash joins to it."""
    first, joined = 0, ""
    for number, line in enumerate(map(_as_typed, text.splitlines()), start=1):
        code, is_open = without_comment(line), _OPEN_WORD.search(joined)
        if is_open and not code:
            continue
        first = first if joined else number
        joined += "" if is_open and not code.startswith("-") else " "
        if code.endswith("\\"):
            joined = (joined + code[:-1]).strip()
            continue
        if whole := (joined + (line if code else "")).strip():
            quoted = _QUOTED.fullmatch(whole)
            yield first, quoted[2].strip() if quoted else whole
        joined = ""
    if joined:
        yield first, joined


def command(line: str, start: int) -> tuple[list[str], list[str]]:
    """Returns the words of the command at `start`, and the text of any others that follow it.

    Redirections, and the commands that it is piped into, are left out.
    """
    text, after = line[start:], ""
    for quote in "\"'`":
        if line.count(quote, 0, start) % 2 and quote in text:  # The command is inside a string.
            text, _, after = text.partition(quote)
            break
    text = re.sub(r" \d(?=[<>])", " ", without_comment(text))  # The 2 of 2>&1 is no argument.
    lexer = shlex.shlex(text, posix=True, punctuation_chars=_OPERATORS)
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        words = iter(list(lexer))
    except ValueError:
        raise ValueError(
            f"{text[-40:]!r} has an open quote or ends in a backslash; close or remove it."
        ) from None
    commands: list[list[str]] = [[]]
    current = commands[0]
    for word in words:
        if not word or word.strip(_OPERATORS):
            current.append(word)
        elif "<" in word or ">" in word:
            next(words, None)
        else:
            current = []
            if word not in ("|", "|&"):
                commands.append(current)
    return commands[0], [*map(" ".join, commands[1:]), without_comment(after)]
