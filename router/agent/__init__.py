"""The agent on each node: it probes the node's links, and has the kernel forward on the routes.

Python never touches a data packet. `site`, `watch`, `view`, `paths`, `rules` and `changes` decide,
and have no I/O. `neighbours`, `kernel` and `uplink` talk, and `agent` joins them. None needs NumPy.
"""
