# Nesterov SGD, as the papers use.
_target_: torch.optim.SGD
_partial_: true
lr: 0.01
momentum: 0.937
nesterov: true
weight_decay: 5.0e-4
fused: true
