# `objects` with every sample subdivided: the most objects per step, for a model with no deep layer that pools globally.
defaults:
  - objects
  - _self_

undivided: 0.0
frozen_norms: 0.0
