"""The visibility of rejected input: log lines, and the cache behind the `rejected` game status."""
