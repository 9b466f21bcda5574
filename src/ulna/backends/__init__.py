"""The backends, each a folder behind one protocol."""
