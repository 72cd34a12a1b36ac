# The multipliers of YOLOv8s.
width: 0.5
depth: 0.33
max_channels: 1024
