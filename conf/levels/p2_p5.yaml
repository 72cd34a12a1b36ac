# Strides 4 to 32.
backbone: [p2, p3, p4, p5]
heads: [p2, p3, p4, p5]
