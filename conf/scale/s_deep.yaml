# The width of YOLOv5s at twice its depth.
width: 0.5
depth: 0.67
