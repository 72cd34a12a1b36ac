# Complete IoU: YOLOv5's box loss.
_target_: skyablate.detection.box_losses.ciou
_partial_: true
