# Strides 8 to 32.
backbone: [p3, p4, p5]
heads: [p3, p4, p5]
