# Generalized IoU.
_target_: skyablate.detection.box_losses.giou
_partial_: true
