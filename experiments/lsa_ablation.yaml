title: LSA_YOLO, table 1 (ablation)
paper:
  name: LSA_YOLO
  note: >-
    The paper names no evaluation split, scoring tool, detection limit or confidence threshold. We assume val, and use
    the coco protocol; other tools can differ from it by up to a point. The paper's false-detection rate divides by a
    number of negatives that detection does not have; ours is 1 - precision. We read rows 2 to 7 as separate changes to
    the baseline, since the paper compares most of them with it.
  protocol: [data=visdrone, data.root=VisDrone, budget=paper]
  images: {train: 6471, val: 548}
  defined_otherwise: [false_detection_rate]
baseline: YOLOv5s
overrides: [model=yolov5s]
components:
  LM-fem: block=lmfem
  CBAM: attention=cbam
  S-ECA (backbone): [attention=seca, "placement=two_stages,two_stages_and_neck"]
  AFF: neck=aff
  S-ECA (neck): [attention=seca, "placement=neck_outputs,two_stages_and_neck"]
  Focal-EIoU: loss=focal_eiou
rows:
  - name: YOLOv5s
    stated: {map50: 0.332, map50_95: 0.167, false_detection_rate: 0.472, miss_rate: 0.575}
  - name: + LM-fem
    overrides: [block=lmfem]
  - name: + CBAM in backbone
    overrides: [attention=cbam, placement=two_stages]
    note: The paper says only that CBAM is added to the backbone. We give it the sites of S-ECA.
  - name: + S-ECA in backbone
    overrides: [attention=seca, placement=two_stages]
    note: The paper replaces two backbone C3s, and does not say which. We replace the first and the last.
  - name: + AFF
    overrides: [neck=aff]
  - name: + SA_PANet
    overrides: [neck=aff, attention=seca, placement=neck_outputs]
  - name: + Focal-EIoU
    overrides: [loss=focal_eiou]
  # Spelt out, not `model=lsa_yolo`, so that the whole table can be run at another scale with `model=yolov5n`.
  - name: LSA_YOLO
    overrides: [block=lmfem, attention=seca, placement=two_stages_and_neck, neck=aff, loss=focal_eiou]
    stated: {map50: 0.411, map50_95: 0.255, false_detection_rate: 0.315, miss_rate: 0.457}
  - name: "Control: no C3s"
    overrides: [attention=identity, placement=two_stages]
    note: Not in the paper. Our two backbone attention rows also remove two C3s; this row only removes them.
claims:
  - text: LM-fem is more accurate than the bottleneck.
    row: + LM-fem
    against: YOLOv5s
    up: [map50, map50_95]
    down: [false_detection_rate, miss_rate]
  - text: LM-fem makes the model smaller, cheaper and faster.
    row: + LM-fem
    against: YOLOv5s
    up: [fps]
    down: [parameters, gflops]
  - text: S-ECA performs better than CBAM (we test both mAPs).
    row: + S-ECA in backbone
    against: + CBAM in backbone
    up: [map50, map50_95]
  - text: CBAM's 7x7 convolution is costly (we test whether S-ECA has fewer GFLOPs).
    row: + S-ECA in backbone
    against: + CBAM in backbone
    down: [gflops]
  - text: AFF is more accurate than concatenation.
    row: + AFF
    against: YOLOv5s
    up: [map50, map50_95]
    down: [false_detection_rate, miss_rate]
  - text: S-ECA in the neck adds to AFF's accuracy.
    row: + SA_PANet
    against: + AFF
    up: [map50, map50_95]
    down: [false_detection_rate, miss_rate]
  - text: S-ECA in the neck adds computation.
    row: + SA_PANet
    against: + AFF
    up: [gflops]
  - text: SA_PANet adds parameters and computation.
    row: + SA_PANet
    against: YOLOv5s
    up: [parameters, gflops]
  - text: Focal-EIoU is more accurate than CIoU.
    row: + Focal-EIoU
    against: YOLOv5s
    up: [map50, map50_95]
    down: [false_detection_rate, miss_rate]
  - text: LSA_YOLO is more accurate than YOLOv5s.
    row: LSA_YOLO
    against: YOLOv5s
    up: [map50, map50_95]
    down: [false_detection_rate, miss_rate]
