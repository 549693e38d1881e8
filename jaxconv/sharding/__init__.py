"""Running one call on many devices: which axes may be split, and what each device then does."""
