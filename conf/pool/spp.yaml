# Pyramid pooling before the deepest stage's body: earlier releases, and YOLOX.
_target_: skyablate.nn.layers.PyramidPooling
_partial_: true
before_body: true
