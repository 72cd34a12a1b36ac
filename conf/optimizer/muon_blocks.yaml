# Muon on blocks of 32 output channels. On YOLOv5s and a small batch, whole kernels would cost as much as the network.
defaults:
  - muon
  - _self_

lr: 0.008
block: 32
