"""Composes overrides into validated, frozen settings. Imports no torch."""
