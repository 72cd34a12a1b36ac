# YOLOv5's box, objectness and class terms.
_target_: skyablate.detection.Criterion
_partial_: true
box_gain: 0.05
objectness_gain: 1.0
class_gain: 0.5
level_balance:
  two_levels: [4, 1]
  three_levels: [4, 1, 0.4]
  four_levels: [4, 1, 0.25, 0.06]
  five_levels: [4, 1, 0.25, 0.06, 0.02]
