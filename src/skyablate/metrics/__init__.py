"""Detection metrics and model cost."""
