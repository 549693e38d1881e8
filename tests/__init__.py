"""Lets every test import `harness`, and `python -m tests.conv_test` find a test in any folder."""

import pathlib
import sys

__path__ += sorted({str(path.parent) for path in pathlib.Path(__path__[0]).glob("*/*_test.py")})
sys.path.extend(__path__)
