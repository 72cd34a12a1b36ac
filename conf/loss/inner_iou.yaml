# Inner-IoU: a base loss whose IoU term uses rescaled boxes (Zhang et al., 2023, arXiv 2311.02877).
_target_: skyablate.detection.inner_iou.inner_iou
_partial_: true
ratio: 1.15  # above 1 for small objects, whose IoU is low; below 1 for large objects
base: ciou  # or iou, giou, eiou, siou
