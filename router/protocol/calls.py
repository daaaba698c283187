"""When a call's path is in trouble. The daemon judges by these, and so does an agent without it."""

LOSING_FROM = 0.01
"""The usual limit for a call's loss."""
LATE_FROM_MS = 100.0
"""Talkers notice 150 ms from mouth to ear, of which the phones take about 50."""
LEAST_LEAD_MS = 20.0
"""A long path is late only if another would bring a packet this much sooner."""
FIRST_HOLD_SECONDS = 30.0
"""How long the path must be well before its copy leaves a costly link."""
