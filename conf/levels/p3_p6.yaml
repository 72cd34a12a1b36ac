# Strides 8 to 64.
backbone: [p3, p4, p5, p6]
heads: [p3, p4, p5, p6]
