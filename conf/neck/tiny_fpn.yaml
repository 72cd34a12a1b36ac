# YOLOv4-tiny's top-down neck.
_target_: skyablate.models.DarknetFpn
_partial_: true
pairs: 0
