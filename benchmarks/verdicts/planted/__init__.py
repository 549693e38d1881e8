"""The faults. Each is a subclass of the right kernel that gets one step wrong."""

from benchmarks.verdicts.planted import addressing, epilogue, precision, stores, terms, unnamed
from benchmarks.verdicts.planted.fault import Fault

FAULTS: dict[str, type[Fault]] = {
    fault.name(): fault
    for module in (terms, addressing, epilogue, stores, precision, unnamed)
    for fault in module.FAULTS
}
