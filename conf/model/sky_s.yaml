# @package _global_
# A larger sky model, for a full dataset and a long schedule.
defaults:
  - override /backbone: timm
  - override /scale: s_deep
  - override /levels: p2_p4
  - override /body: stack
  - override /pool: sppf
  - override /activation: relu
  - override /block: conv
  - override /neck: light
  - override /head: anchor_free
  - override /assigner: nearest
  - override /loss: giou
  - override /recipe: sky_long
