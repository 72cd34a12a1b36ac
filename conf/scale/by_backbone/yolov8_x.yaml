# The multipliers of YOLOv8x.
width: 1.25
depth: 1.0
max_channels: 512
