# The stages of YOLO11 and YOLO26, which end in C2PSA.
_target_: skyablate.models.Darknet
_partial_: true
widths: {stem: 64, p2: 256, p3: 512, p4: 512, p5: 1024}
entry_widths: {p2: 128, p3: 256}  # of the downsampling, where the body widens it
depths: {p2: 2, p3: 2, p4: 2, p5: 2}
with_p6:
  widths: {p5: 768, p6: 1024}
  depths: {p6: 2}
last_shortcuts: true
psa_depth: 2  # 0 removes C2PSA
