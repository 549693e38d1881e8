"""Elementary functions, exact sums and norms with the same bits on every backend."""
