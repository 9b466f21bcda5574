"""The kernel families. Each is a spec that generates its own code, for any instruction set."""
