# Efficient IoU.
_target_: skyablate.detection.box_losses.eiou
_partial_: true
