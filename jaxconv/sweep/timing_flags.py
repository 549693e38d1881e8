"""The flags with which `sweep --benchmark` and `tune` are told how to time."""

import importlib.util
import sys
from typing import Any

from absl import flags

from jaxconv.sweep.config import ConfigError


def define(values: flags.FlagValues) -> None:
    here: Any = {"flag_values": values}
    flags.DEFINE_integer("rounds", 7, "Timed turns for each contender.", lower_bound=1, **here)
    flags.DEFINE_string(
        "torch_python", None, "A Python that has PyTorch. By default this one, if it does.", **here
    )


def torch_python(options: flags.FlagValues) -> str | None:
    python = options.torch_python or (sys.executable if importlib.util.find_spec("torch") else None)
    if python is None:
        print(
            "PyTorch is not installed here; --torch_python names a Python that has it.",
            file=sys.stderr,
        )
    return python


def torch_failed(python: str | None, error: OSError) -> ConfigError:
    return ConfigError(f"--torch_python={python} cannot run PyTorch: {error}")
