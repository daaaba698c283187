"""The parts of `auto`, the daemon's default.

`forecast` and `refresh` predict each link's delay. `calm` decides when a single flow moves, and
`settle` how a split one does. `guard` hands a flow to gradient descent if its regret grows too
fast. Each works on all its links or flows at once.
"""
