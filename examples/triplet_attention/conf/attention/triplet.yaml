# A gate for each pair of axes (Misra et al., 2021).
_target_: triplet_attention.TripletAttention
_partial_: true
kernel_size: 7
