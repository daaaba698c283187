"""Invented networks and traffic that drive the engine in memory, with no broker or kernel."""
