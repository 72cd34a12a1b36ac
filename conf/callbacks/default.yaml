# Only the built-in callbacks, which every run has: weight averaging, the NaN check, the history and the checkpoint.
{}
