"""Measurements on their way from the broker to the engine."""
