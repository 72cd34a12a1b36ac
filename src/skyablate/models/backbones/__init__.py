"""The `backbone` group.

Contract: `Backbone(kit, levels, **options)` receives the `Kit` and the level names to output, finest first. It sets
`channels` to the channel count of each of these levels. `forward(images)` takes RGB (batch, 3, h, w) in [0, 1] and
returns a `Pyramid` of (batch, channels[level], h / stride, w / stride). The default placement requires a `Slot` named
`outputs.<level>` on each output.
"""
