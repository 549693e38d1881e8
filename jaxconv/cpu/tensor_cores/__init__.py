"""The kernel that emulates tensor cores. It gives the loop in `sums/` a tile at a time."""
