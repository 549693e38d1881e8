"""The public functions, and the JAX primitives behind them with their transformation rules."""
