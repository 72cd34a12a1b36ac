# 1 - IoU.
_target_: skyablate.detection.box_losses.iou
_partial_: true
