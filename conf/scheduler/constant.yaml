# No decay after the warmup.
_target_: skyablate.training.lr_scheduler.compute_constant_factor
_partial_: true
