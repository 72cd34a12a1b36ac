# Both two_stages and neck_outputs: our reading of LSA_YOLO's placement.
sites: [backbone.p2.body, backbone.p5.body, neck.*.*.output]
