# Top-down, then bottom-up: YOLOv5's neck.
_target_: skyablate.models.PathAggregation
_partial_: true
depth: 3
bottom_up: true
skips: []
