"""The .npy, .npz and safetensors formats. Sizes are checked first, and nothing is unpickled."""

import ast
import contextlib
import math
import pathlib
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator
from types import ModuleType
from typing import IO

import numpy as np

from jaxconv.spec import checks

_FP8_CODES = {
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
NPY_MAGIC = b"\x93NUMPY"
_MOST_HEADER_BYTES = 2**14
_MOST_AXES = 32
_MOST_DEFLATION = 1100


def _npy_header(file: IO[bytes]) -> tuple[np.dtype, tuple[int, ...], bool]:
    """Returns the dtype, shape and whether the order is Fortran's. NumPy's reader fails on fp8."""
    opening = file.read(8)
    if opening[:6] != NPY_MAGIC or opening[6:7] not in (b"\1", b"\2", b"\3"):
        raise ValueError("this is not a .npy array; save it with numpy.save, or as raw bytes.")
    length = int.from_bytes(file.read(2 if opening[6] == 1 else 4), "little")
    try:
        header = ast.literal_eval(file.read(min(length, _MOST_HEADER_BYTES)).decode())
        text, shape, fortran = header["descr"], _sizes(header["shape"]), header["fortran_order"]
    except (KeyError, MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        raise ValueError("its .npy header is damaged; save it again.") from None
    text = str(text).replace("f1", "V1") if text in ("<f1", "|f1") else str(text)
    if not re.fullmatch(r"[<>|=]?(V[12]|[iu][1248]|f[248]|c8|c16)", text):
        pickled = ", which jaxconv never unpickles" if "O" in text else ""
        raise ValueError(f"it holds {text[:40]!r} items{pickled}; save a plain array of numbers.")
    return np.dtype(text), shape, bool(fortran)


def _sizes(values: tuple[int, ...]) -> tuple[int, ...]:
    if len(values) > _MOST_AXES or not all(checks.is_integer(n) and n >= 0 for n in values):
        raise ValueError("bad shape")
    return tuple(values)


def require_size(found: int, shape: tuple[int, ...], dtype: np.dtype, fix: str) -> None:
    if 0 in shape:
        raise ValueError(f"its shape {shape} has no elements; {fix}.")
    if found != (wanted := math.prod(shape) * dtype.itemsize):
        raise ValueError(
            f"it has {found:,} bytes of data, but {dtype.name}{list(shape)} takes {wanted:,}; "
            f"{fix}."
        )


def read_npy(path: pathlib.Path) -> np.ndarray:
    with path.open("rb") as file:
        dtype, shape, fortran = _npy_header(file)
        start = file.tell()
    require_size(path.stat().st_size - start, shape, dtype, "save it again")
    flat = np.memmap(path, dtype, "r", start, math.prod(shape))
    return flat.reshape(shape, order="F" if fortran else "C")


def _choose(names: Collection[str], name: str | None, usual: Collection[str]) -> str:
    found = [name] if name else [each for each in usual if each in names] or list(names)
    if len(found) != 1 or found[0] not in names:
        listed = ", ".join(map(repr, list(names)[:12])) or "nothing"
        raise ValueError(f"it holds {listed}; choose one by adding :name=NAME to the file.")
    return found[0]


@contextlib.contextmanager
def _npz(path: pathlib.Path) -> Iterator[tuple[zipfile.ZipFile, dict[str, zipfile.ZipInfo]]]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive, {each.filename.removesuffix(".npy"): each for each in archive.infolist()}
    except (
        EOFError,
        OSError,
        OverflowError,
        RuntimeError,
        UnicodeError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise ValueError(f"this .npz archive is damaged ({error}); save it again.") from None


def read_npz(path: pathlib.Path, name: str | None, usual: Collection[str]) -> np.ndarray:
    with _npz(path) as (archive, members):
        member = members[_choose(members, name, usual)]
        is_plain = member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
        if not is_plain or member.file_size > _MOST_DEFLATION * path.stat().st_size:
            raise zipfile.BadZipFile("NumPy does not compress in this way")
        with archive.open(member) as file:
            dtype, shape, fortran = _npy_header(file)
            require_size(member.file_size - file.tell(), shape, dtype, "save it again")
            content = file.read(member.file_size)
    require_size(len(content), shape, dtype, "save it again")
    return np.frombuffer(content, dtype).reshape(shape, order="F" if fortran else "C")


@contextlib.contextmanager
def _safetensors() -> Iterator[ModuleType]:
    import safetensors.numpy

    try:
        yield safetensors
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"safetensors says: {error}; save it again, or in another format."
        ) from None


def read_safetensors(path: pathlib.Path, name: str | None, usual: Collection[str]) -> np.ndarray:
    with _safetensors() as package, package.safe_open(path, "np") as file:
        name = _choose(file.keys(), name, usual)
        code, shape = file.get_slice(name).get_dtype(), tuple(file.get_slice(name).get_shape())
        if code in _FP8_CODES:  # The package gives NumPy only the bytes of these.
            content = dict(package.deserialize(path.read_bytes()))[name]["data"]
            return np.frombuffer(content, _FP8_CODES[code]).reshape(shape)
        if code.startswith(("F4", "F6", "F8", "BOOL")) or 0 in shape:
            raise ValueError(f"it holds {code}{list(shape)}; save some numbers of another type.")
        return file.get_tensor(name)


def names_in(path: pathlib.Path) -> list[str]:
    """Returns the names of the arrays in a safetensors or .npz file."""
    if path.suffix.lower() == ".safetensors":
        with _safetensors() as package, package.safe_open(path, "np") as file:
            return file.keys()
    with _npz(path) as (_, members):
        return list(members)


def write(path: pathlib.Path, array: np.ndarray) -> None:
    """Writes a .npy or safetensors file, or else raw bytes."""
    array = np.array(array, order="C", copy=None)
    is_named = array.dtype.name in ("bfloat16", *_FP8_CODES.values())
    has_name = array.dtype.isbuiltin == 1 or (is_named and path.suffix == ".safetensors")
    array = array if has_name else array.view(f"u{array.itemsize}")  # The file gets its bits.
    if path.suffix == ".safetensors":
        with _safetensors() as package:
            path.write_bytes(package.numpy.save({path.stem: array}))
    elif path.suffix == ".npy":
        np.save(path, array)
    else:
        path.write_bytes(array.tobytes())
