# YOLO11's C3k2: a C2f whose units depend on the site.
_target_: skyablate.nn.layers.C3k2
_partial_: true
narrow: [backbone.p2, backbone.p3]  # units on a quarter of the channels
nested: [backbone.p4, backbone.p5, backbone.p6, bottom_up.last]  # a unit is a C3 of two blocks
attended: []  # one unit, followed by self-attention
