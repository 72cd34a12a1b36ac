# The multipliers of YOLOv8l.
width: 1.0
depth: 1.0
max_channels: 512
