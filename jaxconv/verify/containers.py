"""The .npy, .npz and safetensors formats. Sizes are checked first, and nothing is unpickled."""

import ast
import contextlib
import json
import math
import pathlib
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator
from typing import IO, Any

import numpy as np

from jaxconv.spec import checks

_SAFETENSORS_DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "C64": "complex64",
    **{
        f"{sign[0].upper()}{bits}": f"{sign}{bits}"
        for sign in ("int", "uint")
        for bits in (8, 16, 32, 64)
    },
}
NPY_MAGIC = b"\x93NUMPY"
_MOST_HEADER_BYTES = {"npy": 2**14, "safetensors": 10**8}
_MOST_AXES = 32
_MOST_DEFLATION = 1100


def _npy_header(file: IO[bytes]) -> tuple[np.dtype, tuple[int, ...], bool]:
    """The dtype, the shape and whether the order is Fortran's. NumPy's reader fails on fp8."""
    opening = file.read(8)
    if opening[:6] != NPY_MAGIC or opening[6:7] not in (b"\1", b"\2", b"\3"):
        raise ValueError("this is not a .npy array; save it with numpy.save, or as raw bytes.")
    length = int.from_bytes(file.read(2 if opening[6] == 1 else 4), "little")
    try:
        header = ast.literal_eval(file.read(min(length, _MOST_HEADER_BYTES["npy"])).decode())
        text, shape, fortran = header["descr"], _sizes(header["shape"]), header["fortran_order"]
    except (KeyError, MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        raise ValueError("its .npy header is damaged; save it again.") from None
    text = str(text).replace("f1", "V1") if text in ("<f1", "|f1") else str(text)
    if not re.fullmatch(r"[<>|=]?(V[12]|[iu][1248]|f[248]|c8|c16)", text):
        pickled = ", which jaxconv never unpickles" if "O" in text else ""
        raise ValueError(f"it holds {text[:40]!r} items{pickled}; save a plain array of numbers.")
    return np.dtype(text), shape, bool(fortran)


def _sizes(values: Any) -> tuple[int, ...]:
    is_list = isinstance(values, list | tuple) and len(values) <= _MOST_AXES
    if not is_list or not all(checks.is_integer(size) and size >= 0 for size in values):
        raise ValueError("bad shape")
    return tuple(values)


def require_size(found: int, shape: tuple[int, ...], dtype: np.dtype, mend: str) -> None:
    if 0 in shape:
        raise ValueError(f"its shape {shape} has no elements; {mend}.")
    if found != (wanted := math.prod(shape) * dtype.itemsize):
        raise ValueError(
            f"it has {found:,} bytes of data, but {dtype.name}{list(shape)} takes {wanted:,}; "
            f"{mend}."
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


def _safetensors(path: pathlib.Path) -> dict[str, tuple[str, tuple[int, ...], int, int]]:
    """Each array's type, shape, and first and last byte. That package gives NumPy no fp8."""
    damaged, size = "its safetensors header is damaged; save it again.", path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > min(size - 8, _MOST_HEADER_BYTES["safetensors"]):
            raise ValueError(f"{damaged} It claims {length:,} bytes, in a file of {size:,}.")
        text, first, entries = file.read(length), 8 + length, {}
    try:
        for key, each in json.loads(text).items():
            if key != "__metadata__":
                start, end = _sizes(each["data_offsets"])
                entries[key] = str(each["dtype"]), _sizes(each["shape"]), first + start, first + end
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        raise ValueError(damaged) from None
    if size != (wanted := max((end for *_, end in entries.values()), default=first)):
        raise ValueError(f"it has {size:,} bytes, but its header gives {wanted:,}; save it again.")
    return entries


def read_safetensors(path: pathlib.Path, name: str | None, usual: Collection[str]) -> np.ndarray:
    entries = _safetensors(path)
    code, shape, start, end = entries[_choose(entries, name, usual)]
    dtype = np.dtype(_SAFETENSORS_DTYPES[checks.choice("dtype", code, _SAFETENSORS_DTYPES)])
    require_size(end - start, shape, dtype, "save it again")
    return np.memmap(path, dtype, "r", start, math.prod(shape)).reshape(shape)


def names_in(path: pathlib.Path) -> list[str]:
    if path.suffix.lower() == ".safetensors":
        return list(_safetensors(path))
    with _npz(path) as (_, members):
        return list(members)


def write_safetensors(path: pathlib.Path, name: str, array: np.ndarray) -> None:
    codes = {dtype: code for code, dtype in _SAFETENSORS_DTYPES.items()}
    if array.dtype.name not in codes:
        raise ValueError(f"safetensors has no {array.dtype.name}; use another format.")
    entry = {
        "dtype": codes[array.dtype.name],
        "shape": array.shape,
        "data_offsets": [0, array.nbytes],
    }
    text = json.dumps({name: entry}).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + array.tobytes())
