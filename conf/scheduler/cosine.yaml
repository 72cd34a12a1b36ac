# Cosine decay to schedule.final_lr_factor.
_target_: skyablate.training.lr_scheduler.compute_cosine_factor
_partial_: true
