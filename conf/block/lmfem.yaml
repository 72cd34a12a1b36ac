# LSA_YOLO's four parallel branches.
_target_: skyablate.nn.blocks.LmFem
_partial_: true
window: 5
