"""What the forward kernel does differently for integers: their dots, packing and epilogue."""
