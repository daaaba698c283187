"""The daemon's side of its agents: what it tells them, and what it makes of their reports."""
