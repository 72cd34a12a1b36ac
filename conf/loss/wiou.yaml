# Wise-IoU v3: focuses on boxes of ordinary quality (Tong et al., 2023, arXiv 2301.10051).
_target_: skyablate.detection.wise_iou.WiseIou
_partial_: true
alpha: 1.9
delta: 3.0
momentum: 0.01  # of the running mean, per training step
