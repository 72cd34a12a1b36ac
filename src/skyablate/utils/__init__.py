"""Processes, files, devices and progress reporting. Nothing here depends on a config or a model."""
