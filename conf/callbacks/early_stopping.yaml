# @package _global_
# Validates after every epoch, and stops the run when the validation mAP50 has not improved for 20 of them.
validations: ${epochs}
callbacks:
  early_stopping:
    _target_: pytorch_lightning.callbacks.EarlyStopping
    monitor: val/map50
    mode: max
    patience: 20
    min_delta: 0.0
    verbose: true
