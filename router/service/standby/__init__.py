"""Which daemon of an instance is active, and what passes between it and the others."""
