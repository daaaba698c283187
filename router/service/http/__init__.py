"""The status page, its JSON and the metrics. They read a `Status`, and never the daemon."""
