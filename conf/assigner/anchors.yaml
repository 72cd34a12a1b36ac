# YOLOv5's anchors. The key `anchors` says when they are fitted to the labels.
_target_: skyablate.detection.AnchorAssigner
_partial_: true
max_ratio: 4
refit: true
anchors:
  p2: [[5, 6], [8, 15], [16, 11]]
  p3: [[10, 13], [16, 30], [33, 23]]
  p4: [[30, 61], [62, 45], [59, 119]]
  p5: [[116, 90], [156, 198], [373, 326]]
  p6: [[436, 615], [739, 380], [925, 792]]
