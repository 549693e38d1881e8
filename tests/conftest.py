"""pytest's part: it splits each `sampled` test between two runs, and can insist on a GPU."""

import collections
import math
import os
import zlib

import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    cases = collections.defaultdict(list)
    for item in items:
        if marker := item.get_closest_marker("sampled"):
            cases[item.cls, id(marker)].append(item)
    for group in cases.values():
        (one_in,) = group[0].get_closest_marker("sampled").args
        # In their own order, every nth case of a product could have the same implementation.
        group.sort(key=lambda item: zlib.crc32(item.name.encode()))
        for item in group[math.ceil(len(group) / one_in) :]:
            item.add_marker("exhaustive")


def pytest_addoption(parser):
    parser.addoption("--require_hopper", action="store_true", help="Stop if there is no such GPU.")


def pytest_configure(config):
    # Workers inherit these. They fill every core, so threads within one would only get in the way.
    if config.getoption("numprocesses", None):
        flags = os.environ.get("XLA_FLAGS", "")
        os.environ["XLA_FLAGS"] = f"--xla_cpu_parallel_codegen_split_count=1 {flags}".strip()
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_sessionstart(session):
    if session.config.getoption("require_hopper"):
        from tests import harness

        if not harness.has_hopper():
            pytest.exit("JAX sees no Hopper GPU.", 1)
