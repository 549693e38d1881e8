"""Tools for checking convolutions: `verify`, an oracle, error bounds and a GPU interpreter."""

from jaxconv.check.report import CheckError, ValidationReport
from jaxconv.testing import oracle
from jaxconv.testing.bounds import (
    contraction_error_bound,
    error_bound,
    group_norm_error_bound,
    rms_norm_error_bound,
)
from jaxconv.testing.interpreter import interpret_pallas
from jaxconv.testing.matching import assert_matches_reference
from jaxconv.testing.verdicts import assert_verified, verify

__all__ = [
    "CheckError",
    "ValidationReport",
    "assert_matches_reference",
    "assert_verified",
    "contraction_error_bound",
    "error_bound",
    "group_norm_error_bound",
    "interpret_pallas",
    "oracle",
    "rms_norm_error_bound",
    "verify",
]
