# max(x, 0.1 x).
_target_: torch.nn.LeakyReLU
_partial_: true
negative_slope: 0.1
inplace: true
