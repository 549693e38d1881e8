"""The oracle for quantised arrays, and for the steps that scales add to a sum."""
