# The high-altitude paper's sharpening at three scales.
_target_: skyablate.data.detail_boost.DetailBoost
_partial_: true
sigmas: [1, 2, 4]
weights: [0.8, 0.5, 0.25]
