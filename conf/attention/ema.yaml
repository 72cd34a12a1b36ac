# Efficient multi-scale attention: a gate per cell and channel group (Ouyang et al., ICASSP 2023).
_target_: skyablate.nn.attention.EfficientMultiScaleAttention
_partial_: true
groups: 8
