# Each row adds one option to the row above. The backbone's weights are downloaded from the Hugging Face hub.
title: From YOLOv5s to sky_s
components: {}
rows:
  - name: YOLOv5s
  - name: + native resolution
    overrides: [resolution=native]
  - name: + the sky recipe
    overrides: [resolution=native, recipe=sky_long]
    note: Crops, Muon, the schedule, and NMS at 0.5 with voting. Under budget=quick only the last is new.
  - name: + strides 4 to 16
    overrides: [resolution=native, recipe=sky_long, levels=p2_p4]
  - name: + nearest cells
    overrides: [resolution=native, recipe=sky_long, levels=p2_p4, assigner=nearest]
  - name: + anchor-free head
    overrides: [resolution=native, recipe=sky_long, levels=p2_p4, assigner=nearest, head=anchor_free]
  - name: + GIoU
    overrides: [resolution=native, recipe=sky_long, levels=p2_p4, assigner=nearest, head=anchor_free, loss=giou]
  - name: + light neck
    overrides: [resolution=native, recipe=sky_long, levels=p2_p4, assigner=nearest, head=anchor_free, loss=giou,
      neck=light]
  - name: + MobileNetV4
    overrides: [resolution=native, recipe=sky_long, levels=p2_p4, assigner=nearest, head=anchor_free, loss=giou,
      neck=light, backbone=timm]
  - name: + plain bodies
    overrides: [resolution=native, recipe=sky_long, levels=p2_p4, assigner=nearest, head=anchor_free, loss=giou,
      neck=light, backbone=timm, body=stack]
  - name: + 3x3 blocks
    overrides: [resolution=native, recipe=sky_long, levels=p2_p4, assigner=nearest, head=anchor_free, loss=giou,
      neck=light, backbone=timm, body=stack, block=conv]
  - name: + ReLU
    overrides: [resolution=native, recipe=sky_long, levels=p2_p4, assigner=nearest, head=anchor_free, loss=giou,
      neck=light, backbone=timm, body=stack, block=conv, activation=relu]
  - name: + depth, which is sky_s
    overrides: [resolution=native, recipe=sky_long, levels=p2_p4, assigner=nearest, head=anchor_free, loss=giou,
      neck=light, backbone=timm, body=stack, block=conv, activation=relu, scale=s_deep]
