# The multipliers of YOLOv5n.
width: 0.25
depth: 0.33
