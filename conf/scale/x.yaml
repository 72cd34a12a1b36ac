# The multipliers of YOLOv5x.
width: 1.25
depth: 1.33
