"""Checks of the host, for `router doctor` and for the running agent alike.

`gather` reads the host and changes nothing. The other modules judge what it read, with no I/O.
`examination.py` joins the two, and `watch.py` repeats that while the agent runs.
"""
