"""Judging the output of any kernel, and saying what went wrong with it."""
