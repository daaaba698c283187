"""Keeping a link's queue short: measuring it, and choosing the rate to send at."""
