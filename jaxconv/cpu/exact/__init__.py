"""The kernel for exact sums: float64 dots, and integers where their rounding is in doubt."""
