title: CSPBiA-YOLO, table 2 (comparison)
paper:
  name: CSPBiA-YOLO
  note: >-
    The paper mixes VisDrone with 3,000 images of its own in a split of its own, so its scores are not comparable with
    ours; their order can be. Its training settings are in a table that we do not have, so every model here has the loss
    terms and the recipe of YOLOv5.
  protocol: [data=visdrone, data.root=VisDrone, budget=paper]
baseline: YOLOX-tiny
rows:
  - {name: YOLOv3, overrides: [model=yolov3], stated: {map50: 0.2935}}
  - {name: YOLOv4-tiny, overrides: [model=yolov4_tiny], stated: {map50: 0.2578}}
  - {name: YOLOv5s, overrides: [model=yolov5s], stated: {map50: 0.3017}}
  - {name: YOLOX-tiny, overrides: [model=yolox_tiny], stated: {map50: 0.3028}}
  - {name: CSPBiA-YOLO, overrides: [model=cspbia_yolo], stated: {map50: 0.3235}}
claims:
  - {text: CSPBiA-YOLO is more accurate than YOLOv3., row: CSPBiA-YOLO, against: YOLOv3, up: [map50]}
  - {text: CSPBiA-YOLO is slower than YOLOv3., row: CSPBiA-YOLO, against: YOLOv3, down: [fps]}
  - {text: CSPBiA-YOLO is more accurate than YOLOv4-tiny., row: CSPBiA-YOLO, against: YOLOv4-tiny, up: [map50]}
  - {text: CSPBiA-YOLO is slower than YOLOv4-tiny., row: CSPBiA-YOLO, against: YOLOv4-tiny, down: [fps]}
  - {text: CSPBiA-YOLO is more accurate than YOLOv5s., row: CSPBiA-YOLO, against: YOLOv5s, up: [map50]}
  - {text: CSPBiA-YOLO is slower than YOLOv5s., row: CSPBiA-YOLO, against: YOLOv5s, down: [fps]}
  - {text: CSPBiA-YOLO is more accurate than YOLOX-tiny., row: CSPBiA-YOLO, against: YOLOX-tiny, up: [map50]}
  - {text: CSPBiA-YOLO is slower than YOLOX-tiny., row: CSPBiA-YOLO, against: YOLOX-tiny, down: [fps]}
