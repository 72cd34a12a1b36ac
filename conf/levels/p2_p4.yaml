# Strides 4 to 16.
backbone: [p2, p3, p4]
heads: [p2, p3, p4]
