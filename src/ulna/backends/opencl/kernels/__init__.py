"""Writes OpenCL C. Every kernel takes the arena, the constants, and then numbers, and runs over one dimension."""
