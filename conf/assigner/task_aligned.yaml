# TOOD's task-aligned matching, as in YOLOv8, YOLO11 and YOLO26.
_target_: skyablate.detection.TaskAligned
_partial_: true
top_k: 10
one_to_one_top_k: 7
score_power: 0.5
iou_power: 6.0
