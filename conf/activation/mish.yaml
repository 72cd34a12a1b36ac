# x tanh(softplus(x)).
_target_: torch.nn.Mish
_partial_: true
