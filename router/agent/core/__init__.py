"""The agent's decisions. Events go in, and a desired state, frames and reports come out.

Nothing here has a socket, a clock or a subprocess. Times are seconds on any steady clock.
"""
