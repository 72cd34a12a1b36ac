# YOLOX's anchor-free matching.
_target_: skyablate.detection.SimOta
_partial_: true
top_k: 10
iou_weight: 3.0
