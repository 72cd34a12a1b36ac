title: LSA_YOLO, table 2 (resolution)
paper:
  name: LSA_YOLO
  note: >-
    The paper names no evaluation split, scoring tool or detection limit. We assume val, and use the coco protocol;
    other tools can differ from it by up to a point.
  protocol: [data=visdrone, data.root=VisDrone, budget=paper]
  images: {train: 6471, val: 548}
  defined_otherwise: [false_detection_rate]
baseline: YOLOv5s at 640
rows:
  - name: YOLOv5s at 640
    overrides: [model=yolov5s, resolution=640]
    stated: {map50: 0.332, map50_95: 0.167}
  - name: YOLOv5s at 1024
    overrides: [model=yolov5s, resolution=1024]
  - name: YOLOv5s at 1504
    overrides: [model=yolov5s, resolution=1504]
  - name: LSA_YOLO at 640
    overrides: [model=lsa_yolo, resolution=640]
    stated: {map50: 0.411, map50_95: 0.255}
  - name: LSA_YOLO at 1024
    overrides: [model=lsa_yolo, resolution=1024]
  - name: LSA_YOLO at 1504
    overrides: [model=lsa_yolo, resolution=1504]
    stated: {map50: 0.576}
# The paper states that accuracy and computation rise with the resolution. The four comparisons are our test of that.
claims:
  - text: YOLOv5s gains accuracy from 640 to 1024 px, at more computation.
    row: YOLOv5s at 1024
    against: YOLOv5s at 640
    up: [map50, map50_95, gflops]
  - text: YOLOv5s gains accuracy from 1024 to 1504 px, at more computation.
    row: YOLOv5s at 1504
    against: YOLOv5s at 1024
    up: [map50, map50_95, gflops]
  - text: LSA_YOLO gains accuracy from 640 to 1024 px, at more computation.
    row: LSA_YOLO at 1024
    against: LSA_YOLO at 640
    up: [map50, map50_95, gflops]
  - text: LSA_YOLO gains accuracy from 1024 to 1504 px, at more computation.
    row: LSA_YOLO at 1504
    against: LSA_YOLO at 1024
    up: [map50, map50_95, gflops]
