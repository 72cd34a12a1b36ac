# Strides 16 and 32.
backbone: [p4, p5]
heads: [p4, p5]
