# The multipliers of YOLOv8n.
width: 0.25
depth: 0.33
max_channels: 1024
