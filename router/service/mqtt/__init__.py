"""The daemon's session with the broker: connecting, subscribing, and what the broker lacks."""
