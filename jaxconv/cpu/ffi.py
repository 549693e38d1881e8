"""The structs of XLA's foreign function interface, as far as the runtime reads them.

Each mirrors the struct in jaxlib's `xla/ffi/api/c_api.h` whose name is `XLA_FFI_` and its own.
"""

import ctypes
import functools
import pathlib
import re
from collections.abc import Sequence
from ctypes import c_int32, c_int64, c_size_t, c_void_p
from typing import Any

import jax

KNOWN_VERSIONS = ((0, 4), (0, 5), (0, 6))
METADATA_EXTENSION = 1
STRUCTS: dict[str, Any] = {}


def _struct(name: str, fields: Sequence[tuple[str, Any]]) -> Any:
    STRUCTS[name] = type(name, (ctypes.Structure,), {"_fields_": fields})
    return STRUCTS[name]


def _pointers(*names: str) -> list[tuple[str, Any]]:
    return [(name, c_void_p) for name in names]


_SIZE = ("struct_size", c_size_t)
_HEAD = [_SIZE, ("extension_start", c_void_p)]
_FUNCTIONS = """Error_Create Error_GetDetails Error_Destroy Handler_Register Stream_Get
    Type_Register InvokeContext_Get State_Set State_Get DeviceMemory_Allocate DeviceMemory_Free
    ThreadPool_Schedule ThreadPool_NumThreads"""

Version = _struct("Api_Version", [*_HEAD, ("major_version", c_int32), ("minor_version", c_int32)])
Extension = _struct("InternalExtension", [_SIZE, ("type", c_int32), ("next", c_void_p)])
Metadata = _struct("Metadata", [_SIZE, ("api_version", Version), ("traits", c_int32)])
MetadataExtension = _struct(
    "Metadata_Extension", [("extension_base", Extension), ("metadata", c_void_p)]
)
Buffer = _struct("Buffer", [*_HEAD, ("dtype", c_int32), ("data", c_void_p)])
Arguments = _struct("Args", [*_HEAD, ("size", c_int64), *_pointers("types", "args")])
Results = _struct("Rets", [*_HEAD, ("size", c_int64), *_pointers("types", "rets")])
CallFrame = _struct(
    "CallFrame",
    [*_HEAD, *_pointers("api", "ctx"), ("stage", c_int32), ("args", Arguments), ("rets", Results)],
)
Api = _struct(
    "Api",
    [
        *_HEAD,
        ("api_version", Version),
        *_pointers("internal_api", *(f"XLA_FFI_{name}" for name in _FUNCTIONS.split())),
    ],
)
Error_Destroy = _struct("Error_Destroy_Args", [*_HEAD, *_pointers("error")])
ThreadPool_Schedule = _struct(
    "ThreadPool_Schedule_Args", [*_HEAD, *_pointers("ctx", "task", "data")]
)
ThreadPool_NumThreads = _struct(
    "ThreadPool_NumThreads_Args", [*_HEAD, *_pointers("ctx", "num_threads")]
)


def header() -> pathlib.Path:
    return pathlib.Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")


@functools.cache
def version() -> tuple[int, ...]:
    """Returns jaxlib's major and minor version of the interface, or () if it has no header."""
    text = header().read_text("utf-8") if header().exists() else ""
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJOR|INOR) (\d+)", text)))


def why_unknown() -> str | None:
    if version() in KNOWN_VERSIONS:
        return None
    found = ".".join(map(str, version())) or "unstated"
    return (
        f"this jaxlib's FFI version is {found}, which the kernels have not been checked with; "
        "upgrade jaxconv"
    )
