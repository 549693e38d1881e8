"""Quantised arrays, and the convolutions and contractions that read or make them."""
