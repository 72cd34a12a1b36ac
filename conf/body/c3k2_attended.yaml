# YOLO26's C3k2: nested throughout the neck, with self-attention in the last node.
defaults:
  - c3k2
  - _self_
nested: [backbone.p4, backbone.p5, backbone.p6, top_down.*, bottom_up.*]
attended: [bottom_up.last]
