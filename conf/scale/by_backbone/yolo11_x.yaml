# The multipliers of YOLO11x.
width: 1.5
depth: 1.0
neck_depth: 0.67  # of neck.depth=3, where YOLO11 multiplies 2 by depth
max_channels: 512
large: true
