"""What a call asks for: frozen, hashable, validated once, with no array code."""
