"""The file that `jaxconv tune` continues from and adds its records to."""

import os
import pathlib
import re
import sys

import jax

from jaxconv.dispatch import records
from jaxconv.dispatch.records import Record
from jaxconv.sweep.config import ConfigError


class RecordFile:
    """`latest` holds the records that still apply to the device, by problem and config."""

    def __init__(self, given: str | None, device: str) -> None:
        slug = re.sub(r"\W+", "_", f"{device} jax {jax.__version__}")
        name = f"{slug}_kernel_{records.KERNEL_VERSION}.jsonl"
        self.path = pathlib.Path(given) if given else records.user_folder() / name
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab+") as file:
                found, faults = records.read(self.path)
                file.seek(0)
                content = file.read()
                if (
                    faults
                    and not found
                    and f'{{"format": "{records.FORMAT}"'.encode() not in content
                ):
                    raise ConfigError(
                        f"{self.path} is not a tuning record ({faults[0]}); name another file."
                    )
                file.write(b"\n" * (content[-1:] not in (b"", b"\n")))
        except OSError as error:
            raise ConfigError(f"{self.path} cannot be used ({error}); pass --out.") from None
        for fault in faults:
            print(f"Ignoring part of {self.path}: {fault}. Correct or remove it.", file=sys.stderr)
        current = (each for each in found if each.device == device and each.is_current)
        self.latest = {(each.problem, each.config): each for each in current}

    def append(self, record: Record) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(record.line())
            file.flush()
            os.fsync(file.fileno())
