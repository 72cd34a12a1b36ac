# LSA_YOLO's SE and ECAM in parallel. +attention.depthwise=false makes ECAM's convolutions dense.
_target_: skyablate.nn.attention.Seca
_partial_: true
reduction: 16
average: features  # the paper's form; or logits, gates
