"""What the daemon subscribes to, and what it finds that the broker cannot do."""
