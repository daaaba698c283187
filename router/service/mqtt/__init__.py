"""Talking to the broker: the connection, the two queues, and what comes in on each topic."""
