"""The `neck` group.

Contract: `Neck(kit, channels, levels, **options)` receives the `Kit`, the backbone's `Channels` and the head's level
names, which may be fewer. It sets `channels` to the channel count of each of `levels`. `forward(pyramid)` takes the
backbone's `Pyramid` and returns one of (batch, channels[level], h / stride, w / stride) for `levels`, finest first.
The neck placements match `Slot`s named `<path>.<level>.resampled` and `<path>.<level>.output`.
"""
