"""What the examples share: flag parsing, progress bars and quiet libraries."""

import argparse
import logging
import sys

from jaxconv.cli import parser


class Parser(parser.Parser):
    """Takes flags as the `jaxconv` command does, and exits on a mistake."""

    error = argparse.ArgumentParser.error

    def add_winograd(self):
        self.add_switch("--winograd", help="use Winograd's method, which is faster on a CPU")

    def parse(self, argv=None):
        """Returns the options in `argv`, or else in the command line."""
        flags, others = self.split(sys.argv[1:] if argv is None else argv)
        return self.parse_args([*flags, "--", *others] if others else flags)


def progress(items, **options):
    """Yields the items, with a progress bar on stderr if that is a terminal."""
    import tqdm

    return tqdm.tqdm(items, file=sys.stderr, disable=None, **options)


def quiet_libraries():
    """Keeps request logs out of the output, and download bars too unless it is a terminal."""
    import huggingface_hub.utils  # The training example runs without it.

    for name in ("httpx", "httpx2", "httpcore", "httpcore2", "urllib3"):
        logging.getLogger(name).setLevel(logging.WARNING)
    huggingface_hub.utils.logging.set_verbosity_warning()
    if not sys.stderr.isatty():
        huggingface_hub.utils.disable_progress_bars()
