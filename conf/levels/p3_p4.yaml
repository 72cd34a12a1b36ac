# Strides 8 and 16.
backbone: [p3, p4]
heads: [p3, p4]
