# SIoU: IoU with angle, distance and shape costs (Gevorgyan, 2022, arXiv 2205.12740).
_target_: skyablate.detection.scylla_iou.siou
_partial_: true
theta: 4.0
