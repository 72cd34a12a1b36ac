# The multipliers of YOLOv5l.
width: 1.0
depth: 1.0
