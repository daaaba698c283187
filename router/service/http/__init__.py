"""The status page, its JSON and the metrics. All of it reads a `Status`, and never the daemon."""
