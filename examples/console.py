"""What the examples share: flag parsing, progress bars and quiet libraries."""

import argparse
import logging
import sys

import tqdm

_BOOLEANS = dict.fromkeys(("true", "t", "1"), True) | dict.fromkeys(("false", "f", "0"), False)


class Parser(argparse.ArgumentParser):
    """An argument parser that also takes absl's spellings: `-flag`, `--noflag`, `--flag=true`."""

    def __init__(self, description):
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(description=description, formatter_class=formatter, allow_abbrev=False)
        self._switches = set()

    def add_option(self, name, **settings):
        self.add_argument(f"--{name}", f"-{name}", **settings)

    def add_switch(self, name, help):
        self._switches.add(name)
        self.add_argument(f"--{name}", action="store_true", help=help)
        self.add_argument(f"--no{name}", action="store_false", dest=name, help=argparse.SUPPRESS)

    def add_winograd(self):
        self.add_switch("winograd", "use Winograd's method, which is faster on a CPU")

    def parse(self, argv=None):
        """Returns the options in `argv`, or else in the command line."""
        words = list(sys.argv[1:] if argv is None else argv)
        end = words.index("--") if "--" in words else len(words)
        return self.parse_args([*map(self._respelled, words[:end]), *words[end:]])

    def _respelled(self, word):
        name, has_value, value = word.removeprefix("-").removeprefix("-").partition("=")
        if not word.startswith("-"):
            return word
        if name in ("help", "helpshort", "helpfull", "?"):
            return "--help"
        if name in self._switches and has_value:
            if value.lower() not in _BOOLEANS:
                self.error(f"{word} is not a boolean; pass --{name} or --no{name}")
            return f"--{name}" if _BOOLEANS[value.lower()] else f"--no{name}"
        is_switch = name in self._switches or name.removeprefix("no") in self._switches
        return f"--{name}" if is_switch and not has_value else word


def progress(items, **options):
    """Yields the items, with a progress bar on stderr if that is a terminal."""
    return tqdm.tqdm(items, file=sys.stderr, disable=None, **options)


def quiet_libraries():
    """Keeps request logs out of the output, and download bars too unless it is a terminal."""
    import huggingface_hub.utils  # The training example runs without it.

    for name in ("httpx", "httpx2", "httpcore", "httpcore2", "urllib3"):
        logging.getLogger(name).setLevel(logging.WARNING)
    huggingface_hub.utils.logging.set_verbosity_warning()
    if not sys.stderr.isatty():
        huggingface_hub.utils.disable_progress_bars()
