title: Which attention?
seeds: 3
overrides: [model=yolov5n]
rows:
  - name: CBAM
    overrides: [attention=cbam]
  - name: S-ECA
    overrides: [attention=seca]
  - name: Triplet attention
    overrides: [attention=triplet]
claims:
  - {text: Triplet attention beats S-ECA., row: Triplet attention, against: S-ECA, up: [map50]}
