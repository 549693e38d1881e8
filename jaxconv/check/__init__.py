"""Describes a problem, and judges what a kernel computed for it."""
