"""Real daemons, brokers and networks of namespaces, for the tests, benchmarks and `make lab`.

Nothing here touches the machine's own links, routes or rules.
"""
