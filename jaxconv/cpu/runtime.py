"""Runs a kernel's tasks on XLA's thread pool, as a `jax.ffi` target with no Python in the call.

Each thread starts on a range of neighbouring tasks, which share cache lines, and then takes what
is left of the others' ranges.

XLA does not promise that scheduled work ever runs beside its caller. So the caller takes tasks
too, and waits only for those that a running thread has claimed. A helper that starts late finds
none left; the job's counters are on the heap, and the last thread to leave frees them.
"""

import ctypes
import dataclasses
import functools
import hashlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxconv.cpu import ffi
from jaxconv.cpu.codegen import compiler, ir
from jaxconv.cpu.codegen.host import Host, current_host
from jaxconv.cpu.codegen.ir import ADDRESS, INDEX, Function, Module, Pointer, Value

# The 64-bit fields of a job. The addresses of the call's buffers follow them, and then for each
# thread, in a cache line of its own, the number of tasks that have been claimed from its range.
_DONE, _HOLDERS, _HELPERS, _THREADS, _TASKS, _FUNCTION, _SCRATCH, _STRIDE, _BUFFERS = range(9)
_CLAIMED, _LINE = 32, 8
_NEVER_REUSED = 2**25  # In bytes. glibc maps new memory for each allocation of this size.
_HUGE_PAGE, _MADV_HUGEPAGE = 2**21, 14
_DESCRIBE, _PARALLEL_FOR = "jaxconv_describe", "jaxconv_parallel_for"

# Writes one task, given the function, the call's buffers by name, the task's index and scratch.
type TaskWriter = Callable[[Function, dict[str, Value], Value, Pointer], None]


@dataclasses.dataclass(frozen=True)
class Kernel:
    """Stages of independent tasks, each of which starts when the last has ended.

    Attributes:
      buffers: The names of the call's operands and then its results.
      stages: For each, the number of tasks and the code of one.
      workers: The most threads to use.
      scratch_bytes: The memory that each of them needs.
    """

    buffers: tuple[str, ...]
    stages: Sequence[tuple[int, TaskWriter]]
    workers: int
    scratch_bytes: int

    def source(self, result_bytes: Sequence[int] = ()) -> str:
        """Returns IR whose function `handler` is the FFI handler. Only Linux takes the sizes."""
        module = Module()
        for number, (_, write) in enumerate(self.stages):
            with module.function(f"stage{number}", ADDRESS, INDEX, ADDRESS) as f:
                addresses, index, scratch = f.arguments
                table = Pointer(addresses, "ptr")
                buffers = {name: (table + i).load() for i, name in enumerate(self.buffers)}
                write(f, buffers, index, Pointer(scratch, "float"))
        with module.function("handler", ADDRESS) as f:
            (frame,) = f.arguments
            for is_query in f.cases(_is_metadata_query(frame)):
                if is_query:
                    f.call(_DESCRIBE, ADDRESS, frame)
                    continue
                _ask_for_huge_pages(frame, result_bytes)
                for number, (tasks, _) in enumerate(self.stages):
                    sizes = tasks, min(self.workers, tasks), self.scratch_bytes
                    f.call(_PARALLEL_FOR, ADDRESS, frame, f.address_of(f"stage{number}"), *sizes)
        return str(module)


def _field(address: Value, struct: Any, name: str) -> Pointer:
    elements: dict[type, ir.Element] = {ctypes.c_void_p: "ptr", ctypes.c_int32: "i32"}
    place = Pointer(address, "i8") + getattr(struct, name).offset
    return place.to(elements.get(dict(struct._fields_)[name], "i64"))


def _is_metadata_query(frame: Value) -> Value:
    """Returns whether XLA is only asking for the handler's version, through an extension."""
    f = frame.function
    extension, answer = _field(frame, ffi.CallFrame, "extension_start").load(), f.variable(0)
    with f.when(extension.differs(0)):
        answer.set(_field(extension, ffi.Extension, "type").load().cast("zext", "i64"))
    return answer.get().equals(ffi.METADATA_EXTENSION)


def _ask_for_huge_pages(frame: Value, result_bytes: Sequence[int]) -> None:
    """Advises Linux of very large results, as NumPy does, to save most of their page faults."""
    for index, size in enumerate(result_bytes):
        if size >= _NEVER_REUSED:
            listing = _field(frame, ffi.CallFrame, "rets").address
            buffer = (Pointer(_field(listing, ffi.Results, "rets").load(), "ptr") + index).load()
            start = _field(buffer, ffi.Buffer, "data").load().cast("ptrtoint", "i64")
            first, end = (start + (_HUGE_PAGE - 1)) & -_HUGE_PAGE, (start + size) & -_HUGE_PAGE
            advice = frame.function.typed(_MADV_HUGEPAGE, ir.Type("i32"))
            frame.function.call("madvise", advice.type, first, end - first, advice)


def _write_describe(f: Function) -> None:
    extension = _field(f.arguments[0], ffi.CallFrame, "extension_start").load()
    metadata = _field(extension, ffi.MetadataExtension, "metadata").load()
    _field(metadata, ffi.Metadata, "traits").store(0)
    version = _field(metadata, ffi.Metadata, "api_version").address
    values = (ctypes.sizeof(ffi.Version), 0, *ffi.version())
    for (name, _), value in zip(ffi.Version._fields_, values, strict=True):
        _field(version, ffi.Version, name).store(value)


def _call_xla(frame: Value, name: str, *arguments: Value) -> Value:
    """Calls a function of XLA's. Returns its error, unless the function returns nothing."""
    f, struct = frame.function, getattr(ffi, name)
    packed = f.stack("i8", ctypes.sizeof(struct)).address
    values: tuple[ir.Int, ...] = (ctypes.sizeof(struct), 0, *arguments)
    for (field, _), value in zip(struct._fields_, values, strict=True):
        _field(packed, struct, field).store(value)
    api = _field(frame, ffi.CallFrame, "api").load()
    return f.call(_field(api, ffi.Api, f"XLA_FFI_{name}").load(), ADDRESS, packed)


def _pool_refuses(frame: Value, name: str, *arguments: Value) -> Value:
    """Calls the thread pool, and returns whether that failed, as it does where there is none."""
    error = _call_xla(frame, name, _field(frame, ffi.CallFrame, "ctx").load(), *arguments)
    with frame.function.when(error.differs(0)):
        _call_xla(frame, "Error_Destroy", error)
    return error.differs(0)


def _write_work(f: Function) -> None:
    job, worker = Pointer(f.arguments[0], "i64"), f.arguments[1]
    threads, tasks, stride = ((job + field).load() for field in (_THREADS, _TASKS, _STRIDE))
    scratch = Pointer((job + _SCRATCH).to("ptr").load(), "i8") + worker * stride
    function, done = (job + _FUNCTION).to("ptr").load(), f.variable(0)

    def empty_range(owner: Value) -> None:
        first, stop = owner * tasks // threads, (owner + 1) * tasks // threads
        claimed = job + _CLAIMED + owner * _LINE
        with f.when(first + claimed.atomic_load() < stop):
            task = f.variable(first + claimed.atomic_add(1))
            with f.repeat_while(lambda: task.get() < stop):
                f.call(function, ADDRESS, (job + _BUFFERS).address, task.get(), scratch.address)
                done.set(done.get() + 1)
                task.set(first + claimed.atomic_add(1))

    for turn in f.range(threads):
        empty_range((worker + turn) % threads)
    (job + _DONE).atomic_add(done.get())


def _release(job: Pointer) -> None:
    f = job.address.function
    with f.when((job + _HOLDERS).atomic_add(-1).equals(1)):
        f.run("free", job.address)


def _write_help(f: Function) -> None:
    job = Pointer(f.arguments[0], "i64")
    f.call("work", ADDRESS, job.address, (job + _HELPERS).atomic_add(1) + 1)
    _release(job)


def _copy_addresses(frame: Value, job: Pointer) -> None:
    """Lists the call's buffers in the job. The last result is the workers' scratch."""
    f = frame.function
    count = f.variable(0)
    for name, struct in (("args", ffi.Arguments), ("rets", ffi.Results)):
        listing = _field(frame, ffi.CallFrame, name).address
        buffers = Pointer(_field(listing, struct, name).load(), "ptr")
        for index in f.range(_field(listing, struct, "size").load()):
            data = _field((buffers + index).load(), ffi.Buffer, "data").load()
            (job + _BUFFERS + count.get()).to("ptr").store(data)
            (job + _SCRATCH).to("ptr").store(data)
            count.set(count.get() + 1)


def _write_parallel_for(f: Function) -> None:
    frame, function, tasks, workers, stride = f.arguments
    pool, fields = f.stack("i64", 1), _CLAIMED + workers * _LINE
    pool.store(1)
    heap = f.variable(0, ADDRESS)
    with f.when(workers > 1):
        _pool_refuses(frame, "ThreadPool_NumThreads", pool.address)
        heap.set(f.call("malloc", ADDRESS, 8 * fields))
    is_shared, on_stack = heap.get().differs(0), f.stack("i64", _CLAIMED + _LINE).address
    job = Pointer(ir.select(is_shared, heap.get(), on_stack), "i64")
    threads = ir.select(is_shared, ir.maximum(ir.minimum(workers, pool.load()), 1), 1)
    job.clear(_CLAIMED + threads * _LINE)
    (job + _THREADS).store(threads)
    (job + _HOLDERS).store(1)
    (job + _TASKS).store(tasks)
    (job + _STRIDE).store(stride)
    (job + _FUNCTION).to("ptr").store(function)
    _copy_addresses(frame, job)
    for _ in f.range(threads - 1):
        (job + _HOLDERS).atomic_add(1)
        with f.when(_pool_refuses(frame, "ThreadPool_Schedule", f.address_of("help"), job.address)):
            (job + _HOLDERS).atomic_add(-1)
    f.call("work", ADDRESS, job.address, 0)
    with f.repeat_while(lambda: (job + _DONE).atomic_load() < tasks):
        f.call("sched_yield", ir.Type("i32"))
    with f.when(is_shared):
        _release(job)


def source() -> str:
    """Returns the IR of the part that all kernels share."""
    module = Module()
    for name, write, parameters in (
        ("work", _write_work, [INDEX]),
        ("help", _write_help, []),
        (_DESCRIBE, _write_describe, []),
        (_PARALLEL_FOR, _write_parallel_for, [ADDRESS, INDEX, INDEX, INDEX]),
    ):
        with module.function(name, ADDRESS, *parameters) as f:
            write(f)
    return str(module)


@functools.cache
def _shared_functions(host: Host) -> dict[str, int]:
    engine = compiler.load(source(), host)
    return {name: engine.get_function_address(name) for name in (_DESCRIBE, _PARALLEL_FOR)}


# The address of each kernel that has been compiled, by the name of its FFI target.
handlers: dict[str, int] = {}
_registering = threading.Lock()


@functools.lru_cache(maxsize=1024)
def _registered[T](
    build: Callable[[T, Host], Kernel], problem: T, host: Host, result_bytes: tuple[int, ...]
) -> tuple[Kernel, str]:
    """Compiles a kernel, unless an equal one has been, and returns it with its FFI target's name.

    The name is a hash of the code, so a program from the persistent cache finds the same kernel.
    """
    kernel = build(problem, host)
    text = kernel.source(result_bytes if "linux" in host.triple else ())
    digest = hashlib.sha256(f"{host.triple} {host.name} {host.features} {text}".encode())
    name = f"jaxconv_cpu_{digest.hexdigest()[:32]}"
    with _registering:
        if name not in handlers:
            engine = compiler.load(text, host, _shared_functions(host))
            handlers[name] = engine.get_function_address("handler")
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handlers[name]), platform="cpu")
    return kernel, name


def call[T](
    build: Callable[[T, Host], Kernel],
    problem: T,
    operands: Sequence[jax.Array],
    results: Sequence[jax.ShapeDtypeStruct],
    in_place: bool = False,
) -> list[jax.Array]:
    """Runs the kernel `build(problem, host)`. XLA allocates its scratch as one more result.

    If it works `in_place`, its first result starts as its first operand, and shares that memory.
    """
    sizes = tuple(each.size * each.dtype.itemsize for each in results)
    kernel, name = _registered(build, problem, current_host(), sizes)
    assert len(operands) + len(results) == len(kernel.buffers) < _CLAIMED - _BUFFERS
    scratch = jax.ShapeDtypeStruct((kernel.workers, kernel.scratch_bytes), np.uint8)
    aliases = {0: 0} if in_place else {}
    run = jax.ffi.ffi_call(name, [*results, scratch], input_output_aliases=aliases)
    return list(run(*operands)[:-1])
