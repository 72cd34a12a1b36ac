title: CSPBiA-YOLO (an ablation that the paper lacks)
paper:
  name: CSPBiA-YOLO
  note: >-
    The paper mixes VisDrone with 3,000 images of its own in a split of its own, so its scores are not comparable with
    ours; their order can be. Its training settings are in a table that we do not have, so every model here has the loss
    terms and the recipe of YOLOv5.
  protocol: [data=visdrone, data.root=VisDrone, budget=paper]
baseline: CSPBiA-YOLO
overrides: [model=cspbia_yolo]
components:
  SPP: pool=spp
  BiFPN: neck=bifpn
  CBAM: attention=cbam
  Decoupled head: head=decoupled_softmax
# Each row lists every component, so that another host, such as model=yolo11n, has them to remove.
rows:
  - name: CSPBiA-YOLO
    overrides: [pool=spp, neck=bifpn, attention=cbam, placement=outputs_and_resampling, head=decoupled_softmax]
  - name: without SPP
    overrides: [pool=none, neck=bifpn, attention=cbam, placement=outputs_and_resampling, head=decoupled_softmax]
  - name: without BiFPN
    overrides: [pool=spp, neck=pan, attention=cbam, placement=outputs_and_resampling, head=decoupled_softmax]
  - name: without CBAM
    overrides: [pool=spp, neck=bifpn, attention=none, placement=outputs_and_resampling, head=decoupled_softmax]
  - name: without decoupled head
    overrides: [pool=spp, neck=bifpn, attention=cbam, placement=outputs_and_resampling, head=coupled]
