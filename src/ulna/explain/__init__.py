"""Explains a model: what it holds, where each node runs, and why."""
