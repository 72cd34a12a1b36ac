# @package _global_
# A small detector for drone images that trains in minutes.
defaults:
  - override /backbone: mobilenet
  - override /scale: n
  - override /levels: p3_p4
  - override /body: stack
  - override /pool: sppf
  - override /activation: relu
  - override /block: conv
  - override /neck: light
  - override /head: anchor_free
  - override /assigner: nearest
  - override /loss: giou
  - override /recipe: sky
