"""Data sets and model files."""
