# The stages of YOLOv5 up to release 5, and of YOLOX.
_target_: skyablate.models.Darknet
_partial_: true
widths: {stem: 64, p2: 128, p3: 256, p4: 512, p5: 1024}
depths: {p2: 3, p3: 9, p4: 9, p5: 3}
with_p6:
  widths: {p5: 768, p6: 1024}
  depths: {p5: 9, p6: 3}  # which gives the high-altitude model its stated 11 M parameters
last_shortcuts: false
