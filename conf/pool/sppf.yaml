# Pyramid pooling after the deepest stage's body: YOLOv5 release 6.
_target_: skyablate.nn.layers.PyramidPooling
_partial_: true
before_body: false
