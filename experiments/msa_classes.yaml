title: MSA-YOLO, table 2 (AP by class)
paper:
  name: MSA-YOLO
  note: >-
    The paper reports "mAP" and "AP" without an IoU threshold, and we read them as mAP50 and AP50. It evaluates on a
    test set of 3,190 images; we use the 1,610 of test-dev, because the other labels are not public. It names no
    schedule, input size or scoring tool, so we use YOLOv5's recipe and the coco protocol. It calls its baseline YOLOv5,
    and we infer YOLOv5l release 5 from the cost. Derived GFLOPs assume that the costs of MSAU and AWF add up.
  protocol: [data=visdrone, data.root=VisDrone, budget=paper]
  images: {train: 6471, test: 3190}
per_class: true
baseline: YOLOv5l
overrides: [split=test]
rows:
  - name: YOLOv5l
    overrides: [model=yolov5l_r5]
    stated: {map50: 0.319}
    derived: [map50]
    note: This figure is derived from table 1. The other detectors of the paper's table 2 are not run.
  - name: MSA-YOLO
    overrides: [model=msa_yolo]
    stated: {map50: 0.347}
    stated_ap50: {pedestrian: 0.334, car: 0.768, van: 0.415, truck: 0.414, bus: 0.609, motor: 0.310}
claims:
  - {text: MSA-YOLO is more accurate than its baseline., row: MSA-YOLO, against: YOLOv5l, up: [map50]}
