# SimAM: a gate per value, without parameters (Yang et al., ICML 2021).
_target_: skyablate.nn.attention.SimAm
_partial_: true
regularization: 1.0e-4  # the paper's lambda
