"""Many agents' cores and a daemon's engine, under seeded faults, with no kernel and no clock."""
