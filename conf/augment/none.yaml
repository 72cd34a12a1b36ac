# No mosaic and no transforms.
mosaic: 0.0
final_epochs_without_mosaic: 0
scale: 0.0
translate: 0.0
transforms: {}
