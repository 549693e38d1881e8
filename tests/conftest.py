"""Splits each test that is marked `sampled` between the default run and the exhaustive one."""

import collections
import math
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
