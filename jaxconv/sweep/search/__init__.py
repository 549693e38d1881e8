"""Searches for a shape on which a user's kernel fails, and shrinks it."""
