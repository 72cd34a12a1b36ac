# The choice of YOLOv8's recipe: AdamW for up to 10,000 updates, and MuSGD for more.
_target_: skyablate.training.musgd.select_optimizer
_partial_: true
lr: null  # null is 0.01 / (4 + classes) for AdamW, and 0.01 for MuSGD
momentum: 0.9
weight_decay: 5.0e-4
