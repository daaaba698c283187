"""Daemons, brokers and networks to try the router on, for the tests, benchmarks and `make lab`.

Nothing here touches the machine's own links, routes or rules.
"""
