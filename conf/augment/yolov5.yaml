# Mosaic, scale and translation, then color jitter and flip.
mosaic: 1.0  # the fraction of samples that are four-image mosaics
final_epochs_without_mosaic: 0
scale: 0.5
translate: 0.1
transforms:  # any albumentations transforms, applied in this order
  colour: {_target_: skyablate.data.colour.HsvGain, hue: 0.015, saturation: 0.7, value: 0.4}
  flip: {_target_: albumentations.HorizontalFlip, p: 0.5}
