# Two 3x3s: YOLOv8, YOLO11 and YOLO26.
_target_: skyablate.nn.blocks.DoubleConv
_partial_: true
