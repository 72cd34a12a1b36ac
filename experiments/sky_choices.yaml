# Run it on images held out from train, so that val stays unseen. The backbones' weights are downloaded.
title: sky_n with one choice changed
overrides: [model=sky_n, epochs=1, steps_per_epoch=600, validations=1]
components: {}
rows:
  - name: sky_n
  - name: AdamW
    overrides: [optimizer=adamw]
  - name: No EMA
    overrides: [schedule.ema_decay=0]
  - name: ResNet-18
    overrides: [backbone.name=resnet18.a1_in1k, steps_per_epoch=150]
    note: A quarter of the steps, since each takes about four times as long.
  - name: No distributions
    overrides: [head.bins=null]
  - name: NWD
    overrides: [loss=nwd]
  - name: NMS at 0.6, no voting
    overrides: [scoring.nms_iou=0.6, scoring.voting_iou=null]
  - name: CBAM
    overrides: [attention=cbam]
  - name: S-ECA
    overrides: [attention=seca]
