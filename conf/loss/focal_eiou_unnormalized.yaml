# Focal-EIoU without the division by the sum of its weights, which also lowers the box gain.
_target_: skyablate.detection.box_losses.focal_eiou
_partial_: true
gamma: 0.5
