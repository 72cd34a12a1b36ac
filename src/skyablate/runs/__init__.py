"""A run is a frozen config in a directory named by its hash. Imports no torch."""
