"""Measuring a model: accuracy on a split, cost and latency."""
