# A gate for each row and each column (Hou et al. 2021).
_target_: coordinate_attention.CoordinateAttention
_partial_: true
reduction: 32
