# x sigmoid(x).
_target_: torch.nn.SiLU
_partial_: true
