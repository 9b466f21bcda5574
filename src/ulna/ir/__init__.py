"""The intermediate representation: sizes, types, quantization and the graph."""
