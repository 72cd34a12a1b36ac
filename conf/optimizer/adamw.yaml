# AdamW, which converges faster than SGD within a few hundred steps.
_target_: torch.optim.AdamW
_partial_: true
lr: 0.01
betas: [0.9, 0.99]
weight_decay: 0.05
fused: true
