# Half the side of `objects`, for images that are scaled down.
defaults:
  - objects
  - _self_

side: 256
patch: 64
