# The multipliers of YOLOv5m.
width: 0.75
depth: 0.67
