"""Measures this machine's float32 peak, with a loop of independent FMAs on every core.

python -m benchmarks.fma_peak
"""

import concurrent.futures
import ctypes
import time

from jaxconv.cpu.codegen import compiler, host, ir

CHAINS, STEPS, ROUNDS = 12, 20_000_000, 9


def fma_loop(machine):
    module, vector = ir.Module(), ir.Type("float", machine.lanes)
    with module.function("loop", ir.ADDRESS) as f:
        memory = ir.Pointer(f.arguments[0], "float")
        factor = memory.load(machine.lanes)
        chains = [f.variable(number, vector) for number in range(CHAINS)]
        for _ in f.range(STEPS):
            for chain in chains:
                chain.set(factor.intrinsic("fma", factor, chain.get()))
        memory.store(sum(chain.get() for chain in chains))
    address = compiler.load(str(module), machine).get_function_address("loop")
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)


def flops_per_second():
    machine = host.current_host()
    loop, seconds = fma_loop(machine), []
    with concurrent.futures.ThreadPoolExecutor(machine.cores) as pool:
        for _ in range(ROUNDS):
            buffers = [(ctypes.c_float * machine.lanes)() for _ in range(machine.cores)]
            start = time.perf_counter()
            list(pool.map(loop, buffers))
            seconds.append(time.perf_counter() - start)
    return 2 * CHAINS * STEPS * machine.lanes * machine.cores / min(seconds)


if __name__ == "__main__":
    print(f"{flops_per_second() / 1e9:.0f} GFLOP/s on {host.current_host().cores} cores")
