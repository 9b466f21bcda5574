"""Generates LLVM IR for kernels from their specs. It knows nothing of graphs."""
