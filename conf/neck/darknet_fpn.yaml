# YOLOv3's top-down neck.
_target_: skyablate.models.DarknetFpn
_partial_: true
pairs: 2
