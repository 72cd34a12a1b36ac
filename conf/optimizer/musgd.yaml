# YOLO26's MuSGD: Nesterov SGD plus an orthogonalized update for each kernel.
_target_: skyablate.training.musgd.MuSgd
_partial_: true
lr: 0.01
momentum: 0.9
weight_decay: 5.0e-4
