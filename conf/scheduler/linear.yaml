# Linear decay to schedule.final_lr_factor, as in YOLOv5.
_target_: skyablate.training.lr_scheduler.compute_linear_factor
_partial_: true
