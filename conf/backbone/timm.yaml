# Any timm feature extractor.
_target_: skyablate.models.TimmBackbone
_partial_: true
name: mobilenetv4_conv_small.e2400_r224_in1k
pretrained: true  # from the Hugging Face hub; or false, or a directory that contains the weights
frozen: null  # the last level whose pretrained stages are frozen
frozen_depthwise: false  # whether pretrained depthwise kernels are frozen
lr_factor: 0.2  # multiplies the learning rate of pretrained layers
