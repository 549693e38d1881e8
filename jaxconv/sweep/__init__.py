"""The commands. A config becomes cases, which are checked, timed, tuned or written out."""
