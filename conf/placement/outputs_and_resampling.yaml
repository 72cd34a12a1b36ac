# On the backbone's outputs and after each up- and down-sampling of the neck, as in CSPBiA-YOLO.
sites: [backbone.outputs.*, neck.*.*.resampled]
