"""Training one job."""
