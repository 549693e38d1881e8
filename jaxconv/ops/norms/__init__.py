"""`rms_norm` and `group_norm`, and the primitives that they share."""
