# No lateral convolutions in a PAN, as from YOLOv8 on.
node_widths: {p2: 128, p3: 256, p4: 512, p5: 1024, p6: 1024}  # at a scale of 1, and at most the backbone's
