# @package _global_
# The papers' protocol: full-size models and input, 200 epochs at batch 8.
budget:
  narrow: 1.0  # multiplies every model's width
  max_depth: null  # caps every model's depth multiplier
  shrink: 1.0  # multiplies the resolution
  seeds: 3  # per row of a study
