# For tiny objects: the nearby cells that predict a box best, whether or not they lie inside it.
_target_: skyablate.detection.NearestCells
_partial_: true
top_k: 10
spread: 0.25
iou_power: 2.0
score_power: 0.5
