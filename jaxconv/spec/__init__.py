"""Static descriptions of a call, and the tables of formats, activations and ways to sum."""
