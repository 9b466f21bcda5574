"""Scores input files: one, a folder of them, or a folder spread over a Dask cluster."""
