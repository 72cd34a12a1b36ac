# The stages of YOLOv5 release 6.
_target_: skyablate.models.Darknet
_partial_: true
widths: {stem: 64, p2: 128, p3: 256, p4: 512, p5: 1024}
depths: {p2: 3, p3: 6, p4: 9, p5: 3}
with_p6:
  widths: {p5: 768, p6: 1024}
  depths: {p6: 3}
last_shortcuts: true
