# The multipliers of YOLOX-tiny.
width: 0.375
depth: 0.33
