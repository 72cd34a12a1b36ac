# Muon for kernels and AdamW for the rest, which converges fastest within a few thousand steps.
_target_: skyablate.training.muon.Muon
_partial_: true
lr: 0.005
momentum: 0.9
betas: [0.9, 0.99]
weight_decay: 0.05
block: null  # the number of output channels that are orthogonalized at a time; null is all of them
