title: High-altitude YOLOv5 (comparison, on substitute data)
paper:
  name: High-altitude YOLOv5
  note: >-
    The paper collected its own one-class data set, which is not public. As a substitute, car, van, truck and bus are
    merged into one class and all other boxes dropped, so only the direction of a difference can be tested. The paper's
    text gives no schedule, no confidence threshold, and no IoU threshold for its "mAP", which we read as mAP50.
  protocol: [data=visdrone, data.root=VisDrone, budget=paper]
baseline: YOLOv5s r3
overrides: [classes=vehicles]
rows:
  - name: YOLOv5s r3
    overrides: [model=yolov5s_r3]
    stated: {f1: 0.76, map50: 0.764, precision: 0.695, recall: 0.92}
  - name: Improved
    overrides: [model=high_altitude]
    stated: {f1: 0.84, map50: 0.89, precision: 0.798, recall: 0.98}
claims:
  - text: The improved model is more accurate than YOLOv5s.
    row: Improved
    against: YOLOv5s r3
    up: [map50, f1, precision, recall]
