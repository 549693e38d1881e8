"""`stream`: follows the time axis through a jaxpr, and runs it one chunk at a time."""
