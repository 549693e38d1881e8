"""Lets pytest and `python -m tests.conv_test` find `harness`, as a test run by path does."""

import sys

sys.path.extend(__path__)
