# The box, class and distribution terms of YOLOv8, YOLO11 and YOLO26.
_target_: skyablate.detection.TaskAlignedCriterion
_partial_: true
box_gain: 7.5
class_gain: 0.5
distribution_gain: 1.5  # of the l1 term for a head without bins
