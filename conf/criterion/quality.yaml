# Quality focal loss: the target of a class score is the quality of its box.
_target_: skyablate.detection.QualityCriterion
_partial_: true
box_gain: 1.5
quality_gain: 2.0
class_gain: 0.5
focus: 2.0
distribution_gain: 0.5  # for a head with bins
