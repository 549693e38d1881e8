"""Chooses the back end that runs a call, and plans the call."""
