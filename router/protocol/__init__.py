"""What crosses a wire: every message and topic, and the checks on them. It needs no NumPy."""
