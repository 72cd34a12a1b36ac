title: MSA-YOLO, table 1 (ablation)
paper:
  name: MSA-YOLO
  note: >-
    The paper reports "mAP" and "AP" without an IoU threshold, and we read them as mAP50 and AP50. It evaluates on a
    test set of 3,190 images; we use the 1,610 of test-dev, because the other labels are not public. It names no
    schedule, input size or scoring tool, so we use YOLOv5's recipe and the coco protocol. It calls its baseline YOLOv5,
    and we infer YOLOv5l release 5 from the cost. Derived GFLOPs assume that the costs of MSAU and AWF add up.
  protocol: [data=visdrone, data.root=VisDrone, budget=paper]
  images: {train: 6471, test: 3190}
baseline: YOLOv5l
overrides: [model=yolov5l_r5, split=test]
components:
  MSAU: attention=msau
  AWF: neck=awf_light,awf
rows:
  - name: YOLOv5l
    stated: {map50: 0.319, gflops: 114.6}
    derived: [map50, gflops]
  - name: + MSAU
    overrides: [attention=msau, placement=backbone_blocks]
    stated: {map50: 0.341, gflops: 140.9}
    note: The paper states 7.53 M more parameters. The 1x1 convolution that ends our MSAU is not in its text.
  - name: + AWF
    overrides: [neck=awf_light]
    stated: {map50: 0.328, gflops: 120.0}
    derived: [gflops]
    note: Our half-width form of AWF, chosen to come close to the stated 2.21 M more parameters.
  - name: MSA-YOLO
    overrides: [attention=msau, placement=backbone_blocks, neck=awf_light]
    stated: {map50: 0.347, gflops: 146.3, size_mb: 108}
    derived: [gflops]
    note: The paper states 9.6 M more parameters.
  - name: + AWF, literal
    overrides: [neck=awf, +refine.max_pool=true]
    note: Not in the paper's table. AWF as we read its text, which adds four times the stated parameters.
claims:
  - {text: MSAU raises mAP., row: + MSAU, against: YOLOv5l, up: [map50]}
  - {text: AWF raises mAP., row: + AWF, against: YOLOv5l, up: [map50]}
  - {text: MSA-YOLO is more accurate than its baseline., row: MSA-YOLO, against: YOLOv5l, up: [map50]}
  - text: MSA-YOLO is more accurate than MSAU alone (derived from the two figures).
    row: MSA-YOLO
    against: + MSAU
    up: [map50]
