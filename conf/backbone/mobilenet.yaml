# MobileNetV4-Conv-S from ImageNet. Its first layers, which are the most expensive to train, are frozen.
defaults:
  - timm
  - _self_

frozen: p2
frozen_depthwise: true
