# The stages of YOLOv4-tiny.
_target_: skyablate.models.TinyDarknet
_partial_: true
