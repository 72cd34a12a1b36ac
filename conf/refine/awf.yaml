# MSA-YOLO's per-cell mixture of all levels, at full width. +refine.max_pool=true downsamples by max pooling alone.
_target_: skyablate.nn.fusion.Awf
_partial_: true
light: false
own_share: 0.9  # the initial weight of each level in the mixture for that level
