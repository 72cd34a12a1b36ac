title: Which attention?
seeds: 3
overrides: [model=yolov5n]
rows:
  - name: CBAM
    overrides: [attention=cbam]
  - name: S-ECA
    overrides: [attention=seca]
  - name: Coordinate attention
    overrides: [attention=coordinate]
claims:
  - {text: Coordinate attention beats S-ECA., row: Coordinate attention, against: S-ECA, up: [map50]}
