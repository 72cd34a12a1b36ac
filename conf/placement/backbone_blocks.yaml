# Inside every block of the backbone, within its shortcut: our reading of MSA-YOLO.
sites: [backbone.*.body.units.*.attention]
