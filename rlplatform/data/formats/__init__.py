"""The readers of stored datasets. Each one's `open_*` gives a `Dataset`."""
