# The multipliers of YOLO11s.
width: 0.5
depth: 0.5
neck_depth: 0.33  # of neck.depth=3, where YOLO11 multiplies 2 by depth
max_channels: 1024
large: false
