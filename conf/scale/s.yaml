# The multipliers of YOLOv5s.
width: 0.5
depth: 0.33
