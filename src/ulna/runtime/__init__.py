"""Places a graph on backends and runs it."""
