title: High-altitude YOLOv5 (an ablation that the paper lacks, on substitute data)
paper:
  name: High-altitude YOLOv5
  note: >-
    The paper collected its own one-class data set, which is not public. As a substitute, car, van, truck and bus are
    merged into one class and all other boxes dropped, so only the direction of a difference can be tested. The paper's
    text gives no schedule, no confidence threshold, and no IoU threshold for its "mAP", which we read as mAP50.
  protocol: [data=visdrone, data.root=VisDrone, budget=paper]
baseline: YOLOv5s r3
overrides: [model=yolov5s_r3, classes=vehicles]
components:
  Detail boost: preprocess=detail_boost
  Mish: activation=mish
  BiFPN: neck=bifpn_deep
  Stride-4 head: levels=p2_p5,p2_p5_from_p6
rows:
  - name: YOLOv5s r3
  - name: + detail boost
    overrides: [preprocess=detail_boost]
  - name: + Mish
    overrides: [activation=mish]
  - name: + BiFPN from stride 64
    overrides: [neck=bifpn_deep, levels=p3_p5_from_p6]
  - name: + stride-4 head
    overrides: [levels=p2_p5]
  - name: All four
    overrides: [preprocess=detail_boost, activation=mish, neck=bifpn_deep, levels=p2_p5_from_p6]
