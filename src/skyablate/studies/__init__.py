"""Plans the runs of a sweep or study, and launches them. Only its child processes import torch."""
