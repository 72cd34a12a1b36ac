title: LSA_YOLO, table 3 (AP by class, at 1504 px)
paper:
  name: LSA_YOLO
  note: >-
    The paper names no evaluation split, scoring tool or detection limit. We assume val, and use the coco protocol;
    other tools can differ from it by up to a point.
  protocol: [data=visdrone, data.root=VisDrone, budget=paper]
  images: {train: 6471, val: 548}
  defined_otherwise: [false_detection_rate]
per_class: true
baseline: YOLOv5s
overrides: [resolution=1504]
rows:
  - name: YOLOv5s
    overrides: [model=yolov5s]
    note: The paper's text does not list the other detectors of its table 3. We run only this baseline.
  - name: LSA_YOLO
    overrides: [model=lsa_yolo]
    stated: {map50: 0.576}
claims:
  - text: At 1504 px, LSA_YOLO has the highest mAP50 (we test it against YOLOv5s).
    row: LSA_YOLO
    against: YOLOv5s
    up: [map50]
