# YOLOX's separate branches for classes and boxes.
_target_: skyablate.models.DecoupledHead
_partial_: true
width: 256
softmax: false
