# The normalized Wasserstein distance, for boxes of a few pixels.
_target_: skyablate.detection.box_losses.nwd
_partial_: true
constant: 12.8  # pixels; the paper uses its dataset's mean object size
