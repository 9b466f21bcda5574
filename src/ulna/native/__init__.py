"""Turns LLVM IR into running code: compile workers, the cache, loading, and the thread pool."""
