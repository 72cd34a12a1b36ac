# On each feature map that the backbone passes to the neck.
sites: [backbone.outputs.*]
