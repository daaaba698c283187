"""What only reproduces the papers, for the tests and `make bench-regret`. No daemon runs it."""
