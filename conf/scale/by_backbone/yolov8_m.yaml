# The multipliers of YOLOv8m.
width: 0.75
depth: 0.67
max_channels: 768
