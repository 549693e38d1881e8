"""Lets `python -m tests.conv_test` and pytest find `harness`, as `python tests/conv_test.py` does."""

import sys

sys.path.extend(__path__)
