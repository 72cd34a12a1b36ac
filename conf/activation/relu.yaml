# max(x, 0).
_target_: torch.nn.ReLU
_partial_: true
inplace: true
