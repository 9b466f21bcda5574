"""Reads model files into the one vocabulary of operators. Nothing past this package knows a file's format."""
