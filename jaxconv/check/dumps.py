"""`Dump`: an array in a file, as the command line names it."""

import dataclasses
import math
import os
import pathlib
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxconv.check import containers
from jaxconv.check.containers import require_size
from jaxconv.spec import checks, formats

# Other names that an array may have in an archive or a folder.
_ALIASES = {
    "x": ("input",),
    "w": ("weight", "weights"),
    "y": ("output", "out", "d"),
    "dy": ("grad_output",),
    "dx": ("grad_input",),
    "dw": ("grad_weight",),
    "dbias": ("grad_bias",),
}
_SUFFIXES = (".npy", ".npz", ".safetensors", ".bin", ".raw")
_RAW_OPTIONS = ["strides", "offset", "endian"]


@dataclasses.dataclass(frozen=True)
class Dump:
    """A file and the options after its name, as in "x.bin:dtype=float16:strides=96,24,1"."""

    path: pathlib.Path
    role: str
    name: str | None = None
    dtype: str | None = None
    shape: tuple[int, ...] | None = None
    strides: tuple[int, ...] | None = None
    offset: int = 0
    endian: str = "little"

    @classmethod
    def parse(cls, text: str, role: str) -> "Dump":
        path, *pairs = [text] if os.path.isfile(text) else re.split(r":(\w+)=", text)
        given: dict[str, Any] = dict(zip(pairs[::2], pairs[1::2], strict=True))
        checks.known_keys(given, [field.name for field in dataclasses.fields(cls)][2:])
        for key in given.keys() & {"shape", "strides", "offset"}:
            numbers = r"\d{1,18}" + ("" if key == "offset" else r"([,x]\d{1,18}){0,31}")
            if not re.fullmatch(numbers, given[key].replace(" ", "").strip("()[],"), re.ASCII):
                example = "a count of bytes" if key == "offset" else "numbers, as in 2,4,17"
                raise ValueError(f"{key}={given[key]!r}; pass {example}.")
            values = tuple(map(int, re.findall(r"\d+", given[key])))
            given[key] = values[0] if key == "offset" else values
        if "dtype" in given:
            checks.choice("dtype", given["dtype"], formats.DTYPES)
        checks.choice("endian", given.get("endian", "little"), ("little", "big"))
        if not os.path.isfile(path):
            raise ValueError(f"{path!r} is not a file; check the name.")
        return cls(pathlib.Path(path), role, **given)

    @property
    def kind(self) -> str:
        with self.path.open("rb") as file:
            opening = file.read(6)
        suffix = self.path.suffix.lower()[1:]
        if suffix in ("pt", "pth", "pkl", "pickle"):
            raise ValueError("this is a pickle, which jaxconv never loads; save it as safetensors.")
        if opening == containers.NPY_MAGIC:
            return "npy"
        return suffix if suffix in ("npy", "npz", "safetensors") else "raw"

    def stated_shape(self) -> tuple[int, ...] | None:
        return self.shape if self.shape or self.kind == "raw" else self.read().shape

    def stated_dtype(self) -> str | None:
        return self.dtype if self.dtype or self.kind == "raw" else self.read().dtype.name

    def read(
        self, shape: tuple[int, ...] | None = None, dtype: np.dtype | None = None
    ) -> np.ndarray:
        """Returns the array. A raw file has this shape and dtype, unless it was given its own."""
        kind, usual = self.kind, _names_of(self.role)
        unread = {"raw": ["name"], "npy": ["name", *_RAW_OPTIONS]}.get(kind, _RAW_OPTIONS)
        for key in unread:
            if getattr(self, key) != getattr(Dump, key):
                raise ValueError(f"{key}= does not apply to a {kind} file; leave it out.")
        if kind == "raw":
            return self._raw(shape if self.shape is None else self.shape, self.dtype or dtype)
        readers = {"npz": containers.read_npz, "safetensors": containers.read_safetensors}
        array = (
            readers[kind](self.path, self.name, usual)
            if kind in readers
            else containers.read_npy(self.path)
        )
        array = np.asarray(array, array.dtype.newbyteorder("="))
        if self.dtype and self.dtype != array.dtype:
            if array.dtype.kind not in "Viu" or array.itemsize != formats.itemsize(self.dtype):
                raise ValueError(f"it holds {array.dtype}, not the bits of dtype={self.dtype}.")
            array = array.view(self.dtype)
        if self.shape is not None:
            require_size(array.nbytes, self.shape, array.dtype, "check shape=")
            array = array.reshape(self.shape)
        return array

    def _raw(self, shape: tuple[int, ...] | None, dtype: np.dtype | str | None) -> np.ndarray:
        if shape is None or dtype is None:
            raise ValueError(
                "a raw file does not say what it holds; give a problem, or add both "
                ":dtype=float16 and :shape=2,4,17 to its name."
            )
        dtype, found = np.dtype(dtype), max(self.path.stat().st_size - self.offset, 0)
        if self.strides is None or 0 in shape:
            require_size(found, shape, dtype, "check the problem, or add :dtype= or :strides=")
        else:
            _check_strides(found, shape, self.strides, dtype)
        flat = np.asarray(np.memmap(self.path, dtype, "r", self.offset, found // dtype.itemsize))
        if self.endian == "big":
            word = dtype.itemsize // (2 if dtype.kind == "c" else 1)
            flat = flat.view(f"u{word}").byteswap().view(dtype)
        if self.strides is None:
            return flat.reshape(shape)
        steps = [
            dtype.itemsize * each * (size > 1)
            for size, each in zip(shape, self.strides, strict=True)
        ]
        return np.ndarray(shape, dtype, flat.view(np.uint8).data, strides=steps)


def _names_of(role: str) -> tuple[str, ...]:
    return (role, *_ALIASES.get(role, ()))


def find_all(source: pathlib.Path, roles: Iterable[str]) -> dict[str, Dump]:
    """Returns those of the arrays that an archive or a folder has, by their usual names."""
    if source.is_dir():
        files = [path for path in sorted(source.iterdir()) if path.suffix.lower() in _SUFFIXES]
        entries: list[tuple[str, pathlib.Path, str | None]] = [
            (path.stem, path, None) for path in files
        ]
    elif source.suffix.lower() in (".npz", ".safetensors"):
        entries = [(name, source, name) for name in containers.names_in(source)]
    else:
        raise ValueError("pass a folder, or a .npz or .safetensors file.")
    found = {}
    for role in roles:
        names = _names_of(role)
        matches = [Dump(path, role, name) for key, path, name in entries if key.lower() in names]
        if matches[1:]:
            both = " and ".join(each.name or each.path.name for each in matches)
            raise ValueError(
                f"{both} could each be {role}; remove one, or pass every file by flag."
            )
        if matches:
            found[role] = matches[0]
    return found


def _check_strides(
    found: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype
) -> None:
    """Requires a file that ends at the last element, or within the padding after it."""
    if len(strides) != len(shape):
        raise ValueError(f"strides={strides}; pass one, in elements, for each axis of {shape}.")
    pairs = list(zip(shape, strides, strict=True))
    span = 1 + sum((size - 1) * stride for size, stride in pairs)
    if span < math.prod(shape) or any(size > 1 and not stride for size, stride in pairs):
        raise ValueError(f"strides={strides} make elements of {shape} overlap; check their order.")
    least, most = (dtype.itemsize * each for each in (span, max(span, *map(math.prod, pairs))))
    if not least <= found <= most:
        wanted = f"{least:,}" + (f" to {most:,}" if most > least else "")
        raise ValueError(
            f"it has {found:,} bytes of data, but {dtype.name}{list(shape)} with strides={strides} "
            f"takes {wanted}; strides count elements, not bytes."
        )
