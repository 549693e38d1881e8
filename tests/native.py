"""Calls the CPU kernels as XLA would, but with every buffer against a page that cannot be touched.

    python tests/native.py FIRST_SEED STOP_SEED [BYTES_TO_CUT]

checks those random layers that way. A stray access ends the process with a signal.
"""

import ctypes
import dataclasses
import mmap
import sys
import threading
from unittest import mock

import harness
import jax
import numpy as np
from random_cases import random_cpu_case

from jaxconv.cpu import ffi, runtime
from jaxconv.cpu.codegen import host

FUNCTION = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
LIBC = ctypes.CDLL(None)


def guarded(size, at_end, cut=0):
    """Returns bytes of NaN that end where a guard page starts, or start where one ends."""
    page = mmap.PAGESIZE
    inside = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inside + 2 * page), np.uint8)
    memory[:] = 0xFF
    for offset in (0, page + inside):
        assert LIBC.mprotect(ctypes.c_void_p(memory.ctypes.data + offset), page, 0) == 0
    start = page + (inside - size + cut if at_end else 0)
    return memory[start : start + size]


class Pool:
    """A stand-in for XLA's thread pool. If it `is_busy`, it runs nothing until `finish`."""

    def __init__(self, threads, is_busy=False):
        self.helpers = []

        def count(address):
            place = ffi.ThreadPool_NumThreads.from_address(address).num_threads
            ctypes.c_int64.from_address(place).value = threads

        def schedule(address):
            request = ffi.ThreadPool_Schedule.from_address(address)
            self.helpers.append(
                threading.Thread(target=FUNCTION(request.task), args=[request.data])
            )
            if not is_busy:
                self.helpers[-1].start()

        self.functions = {"NumThreads": FUNCTION(count), "Schedule": FUNCTION(schedule)}
        self.api = ffi.Api(
            **{
                f"XLA_FFI_ThreadPool_{name}": ctypes.cast(function, ctypes.c_void_p)
                for name, function in self.functions.items()
            }
        )

    def call(self, name, operands, results):
        buffers = [ffi.Buffer(data=each.ctypes.data) for each in (*operands, *results)]
        table = np.array(list(map(ctypes.addressof, buffers)), np.uint64)
        frame = ffi.CallFrame(
            api=ctypes.addressof(self.api),
            args=ffi.Arguments(size=len(operands), args=table.ctypes.data),
            rets=ffi.Results(size=len(results), rets=table[len(operands) :].ctypes.data),
        )
        assert FUNCTION(runtime.handlers[name])(ctypes.addressof(frame)) is None

    def finish(self):
        for helper in self.helpers:
            if helper.ident is None:
                helper.start()
            helper.join()


def outside_xla(make_pool, cut=0):
    """Returns a context in which kernels run on such a pool, once against each guard page."""

    def ffi_call(name, types, input_output_aliases):
        def run(*arrays):
            for at_end in (False, True):
                operands = [guarded(each.nbytes, at_end) for each in arrays]
                for place, array in zip(operands, arrays, strict=True):
                    place[:] = np.frombuffer(np.asarray(array).tobytes(), np.uint8)
                results = [guarded(each.size * each.dtype.itemsize, at_end, cut) for each in types]
                for operand, result in input_output_aliases.items():
                    results[result] = operands[operand]
                pool = make_pool()
                pool.call(name, operands, results)
                found = [
                    r.view(t.dtype).reshape(t.shape) for r, t in zip(results, types, strict=True)
                ]
                found = [each.copy() for each in found[:-1]]
                pool.finish()
            return [*found, np.zeros(types[-1].shape, np.uint8)]

        return lambda *arrays: jax.pure_callback(run, types, *arrays)

    return mock.patch.object(jax.ffi, "ffi_call", ffi_call)


def other_hosts(cores):
    """Returns hosts with the registers of AVX-512, AVX2 and NEON, whose code this CPU can run.

    LLVM splits vectors that are too wide for it.
    """
    here = dataclasses.replace(host.detect(), cores=cores)
    plain = dataclasses.replace(here, has_bfloat16_dot=False, has_vnni=False)
    oldest = plain if here.is_arm else dataclasses.replace(plain, name="haswell", features="")
    return [
        dataclasses.replace(
            here, lanes=16, registers=32, has_vnni=here.has_vnni and here.lanes == 16
        ),
        dataclasses.replace(oldest, lanes=8, registers=16),
        dataclasses.replace(plain, lanes=4, registers=32),
    ]


def main(first, stop, cut=0):
    for seed in range(first, stop):
        print(seed, flush=True)
        machine = other_hosts(cores=1 + seed % 4)[seed % 3]
        with host.forced_host(machine), outside_xla(lambda: Pool(3), cut):
            harness.TestCase().check(random_cpu_case(seed), "cpu")
        jax.clear_caches()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
