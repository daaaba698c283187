"""Networks of Linux namespaces, for the tests, the benchmarks and `make lab`.

Nothing here touches the machine's own links, routes or rules.
"""
