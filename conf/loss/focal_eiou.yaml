# EIoU weighted toward boxes with high IoU, over the sum of the weights (Zhang et al., 2022): LSA_YOLO's box loss.
_target_: skyablate.detection.box_losses.NormalizedFocalEiou
_partial_: true
gamma: 0.5
