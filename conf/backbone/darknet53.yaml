# The stages of YOLOv3.
_target_: skyablate.models.Darknet
_partial_: true
widths: {stem: 64, p2: 128, p3: 256, p4: 512, p5: 1024}
depths: {p2: 2, p3: 8, p4: 8, p5: 4}
with_p6:
  widths: {p5: 768, p6: 1024}
  depths: {p6: 4}
last_shortcuts: true
