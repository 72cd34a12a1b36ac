# Heads at strides 4 to 32, under a top-down path from stride 64.
backbone: [p2, p3, p4, p5, p6]
heads: [p2, p3, p4, p5]
