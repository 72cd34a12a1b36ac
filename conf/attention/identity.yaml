# The control: replaces the modules that `placement` matches with the identity.
_target_: skyablate.nn.layers.Slot
_partial_: true
