"""Tools for checking convolutions: an oracle, a report and a GPU simulator."""

from jaxconv.testing import oracle
from jaxconv.testing.interpreter import interpret_pallas
from jaxconv.testing.report import CheckError, ValidationReport

__all__ = ["CheckError", "ValidationReport", "interpret_pallas", "oracle"]
