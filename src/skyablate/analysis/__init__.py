"""Statistical analysis of a study's runs, returned as plain data for the report. Imports no torch.

`summary.summarise` is cheap and `diagnostics.diagnose` is expensive. `docs/statistics.md` explains the methods.
"""
