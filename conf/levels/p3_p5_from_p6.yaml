# Heads at strides 8 to 32, under a top-down path from stride 64.
backbone: [p3, p4, p5, p6]
heads: [p3, p4, p5]
