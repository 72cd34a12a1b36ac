# Replaces the C3 of the first and the last backbone stage. LSA_YOLO replaces two, and does not say which.
sites: [backbone.p2.body, backbone.p5.body]
