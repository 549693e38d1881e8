"""Reads benchdnn's command lines and batch files, in which an option lasts until `--reset`."""

import itertools
import math
import pathlib
import re
from collections.abc import Iterator, Sequence

from jaxconv.importers import commands, descriptor, onednn, shell, text_files
from jaxconv.importers.imported import Imported, Refused, attempt

# These say how benchdnn runs, and not what it computes.
RUN_OPTIONS = {
    *("alg", "allow-enum-tags-only", "attr-deterministic", "attr-same-pd-check"),
    *("attr-scratchpad", "canonical", "check-ref-impl", "cold-cache", "cpu-isa-hints", "ctx-exe"),
    *("ctx-init", "engine", "execution-mode", "fast-ref", "fast-ref-gpu", "fix-times-per-prb"),
    *("global-impl", "global-skip-impl", "impl", "max-ms-per-prb", "mem-check", "memory-kind"),
    *("mode", "mode-modifier", "num-streams", "perf-template", "repeats-per-prb"),
    *("runtime_dims_masks", "skip-impl", "start", "stream-kind", "summary", "verbose"),
}
_OLD_NAMES = {"bia_dt": "bia-dt"}
_MOST_WORDS, _MOST_DEPTH, _MOST_COMBINATIONS = 10**6, 16, 10_000


class Run:
    """One run of benchdnn: its driver, and the options that it has read so far."""

    def __init__(self, folder: pathlib.Path) -> None:
        self._folders = [folder]  # Where batch files are looked for, the latest first.
        self._driver: str | None = None
        self._words = 0
        self._reset()

    def _reset(self) -> None:
        self._options = {name: [value] for name, value in onednn.DEFAULTS.items()}
        self._match: re.Pattern[str] | None = None

    def read(
        self, where: str, words: Sequence[str], depth: int = 0
    ) -> Iterator[Imported | Refused]:
        """Yields the problems in these words: one for each combination of the options' lists."""
        self._words += len(words)
        if self._words > _MOST_WORDS:
            raise ValueError(f"there are over {_MOST_WORDS:,} words; use fewer --batch files.")
        for word in words:
            name, equals, value = word.removeprefix("--").partition("=")
            if re.fullmatch(r"-v\d+|(\S*[/\\])?benchdnn(\.exe)?", word):
                continue
            if not word.startswith("--"):
                yield from self._problems(where, word)
            elif word == "--reset":
                self._reset()
            elif not equals:
                self._driver = name
            elif name == "batch":
                yield from self._batch(where, value, depth)
            elif name == "match":
                self._match = _basic_regex(where, value)
            elif name not in RUN_OPTIONS:
                name = _OLD_NAMES.get(name, name)
                values = (each or onednn.DEFAULTS.get(name, "") for each in value.split(","))
                self._options[name] = list(dict.fromkeys(values))

    def _batch(self, where: str, name: str, depth: int) -> Iterator[Imported | Refused]:
        paths = [folder / name for folder in self._folders]
        path = next((each for each in paths if each.is_file()), paths[0])
        if depth == _MOST_DEPTH or not path.is_file():
            fault = "includes itself" if path.is_file() else "is not a file"
            raise ValueError(f"{where}: {path} {fault}; check --batch={name}.")
        self._folders.insert(0, path.parent)
        for number, line in shell.lines(text_files.read(path)):
            yield from self.read(
                f"{path.name}, line {number}", commands.batch_words(line), depth + 1
            )
        self._folders.pop(0)

    def _problems(self, where: str, text: str) -> Iterator[Imported | Refused]:
        if math.prod(map(len, self._options.values())) > _MOST_COMBINATIONS:
            raise ValueError(
                f"{where}: the options' lists make over {_MOST_COMBINATIONS:,} problems; shorten "
                "them."
            )
        # Files of shapes leave the driver to the command line.
        driver = self._driver or ("matmul" if descriptor.is_matmul(text) else "conv")
        for values in itertools.product(*self._options.values()):
            options = dict(zip(self._options, values, strict=True))
            yield from attempt(where, self._problem, driver, text, options)

    def _problem(self, driver: str, text: str, options: onednn.Options) -> Imported | None:
        if self._match:
            stated = [f"--{each}" for each in onednn.changed(options | {"mb": "0"})]
            if not self._match.search(
                " ".join([*stated, str(onednn.sizes(driver, text, options))])
            ):
                return None
        return onednn.problem(driver, text, options)


def _basic_regex(where: str, pattern: str) -> re.Pattern[str]:
    """Compiles a POSIX basic regular expression, in which +?|(){} are special only if escaped."""
    swapped = re.sub(r"(\\?)([+?|(){}])", lambda m: m[2] if m[1] else f"\\{m[2]}", pattern)
    try:
        if "[:" in pattern:
            raise re.error("named classes are not read")
        return re.compile(swapped)
    except re.error as error:
        raise ValueError(
            f"{where}: --match={pattern} cannot be used ({error}); write one like .*kh3[^0-9].*"
        ) from None
