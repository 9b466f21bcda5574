"""The vocabulary of operators, one module to a family, and the emitter that puts them into a graph."""
