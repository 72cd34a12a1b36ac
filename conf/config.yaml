# An option can override the groups listed before it: `neck` selects a fusion, `data` a budget, and `model` any part.
defaults:
  - _self_
  - backbone: csp_darknet
  - scale: s
  - levels: p3_p5
  - stem: conv6
  - body: c3
  - pool: sppf
  - activation: silu
  - block: bottleneck
  - attention: none
  - placement: backbone_outputs
  - fusion: concat
  - refine: none
  - laterals: conv
  - upsample: nearest
  - downsample: conv
  - neck: pan
  - criterion: yolov5
  - assigner: anchors
  - head: coupled
  - loss: ciou
  - optimizer: sgd
  - scheduler: linear
  - augment: yolov5
  - crops: none
  - preprocess: none
  - classes: all
  - trainer: default
  - logger: wandb
  - recipe: yolov5
  - budget: paper
  - data: demo
  - model: yolov5s
  - callbacks: default
  - optional scale/by_backbone@scale: ${backbone}_${scale}  # YOLOv8 and YOLO11 have their own multipliers

# The keys from here up to `store` are hashed into the run id.
revision: 3  # incremented when a code change alters results, so that old runs are not reused
resolution: 640  # the longer side of an image, in pixels; or native, which disables resizing
epochs: 200
steps_per_epoch: null  # null is one pass over the images, or with crops over the same number of pixels
minutes: null  # fits the whole schedule into this much training time; such a run is not bit-reproducible
batch_size: 8  # the total over all devices
devices: 1  # the number of DDP processes, which divide each batch
seed: 0
weights: null  # initial weights: a run's id or directory, or a .pt file; without model=, it brings its architecture
split: val  # the split that is evaluated
precision: auto  # bf16 where the hardware has it, fp16 on an older GPU, otherwise float32; the result is hashed
anchors: auto  # fitted in every row if the dataset needs it, else in none; or fit, keep, or coverage (decided per run)

data:
  fraction: 1.0  # of the training images; the subset is the same for every row and seed

raster:  # the conversion to 8-bit RGB; it is hashed only if it affects the dataset's images
  bands: null  # one or three bands of a TIFF, numbered from 1; null selects red, green and blue, or else the first ones
  scaling: robust  # for more than 8 bits: each image's range without outliers; or a fixed [low, high]; or legacy

schedule:
  final_lr_factor: 0.01
  hold: 0.0  # the fraction of the run before the learning rate starts to decay
  smooth: false  # true decays the learning rate at each step; false at each epoch, as in YOLOv5
  warmup_epochs: 3
  warmup_min_steps: 100
  warmup_bias_lr: 0.1
  warmup_momentum: 0.8
  images_per_update: 64  # gradients are accumulated over up to this many images
  clip_norm: 10
  ema_decay: 0.9999
  ema_ramp_updates: 2000

scoring:
  min_confidence: 0.001
  nms: true  # head=nms_free sets it to false; true then selects its one-to-many branches
  nms_iou: 0.6
  voting_iou: null  # box voting: each box that NMS keeps becomes the mean of the candidates with at least this IoU
  several_classes: true  # multi-label NMS: one box can be detected as several classes
  max_detections: 500
  confidence: null  # the threshold for precision and recall; null selects the one with the best F1
  common_false_rate: 0.5  # the miss rate is also reported at this false-detection rate

# The remaining keys do not affect the run id.
store: runs
device: auto  # cpu, cuda or cuda:N
code: checked  # for the user's modules of the run in `weights`: stored executes its copy, and current skips the check
workers: auto  # the number of data loader processes
compile: auto  # on one GPU, a CUDA graph of the whole step; true adds torch.compile, and false is eager mode
validations: 10  # the number of validations, including the final one
wandb:
  mode: auto  # online if logged in, otherwise offline; or online, offline, disabled
  project: ${oc.env:WANDB_PROJECT,skyablate}
  entity: ${oc.env:WANDB_ENTITY,null}
  group: null  # by default the study or sweep
  tags: []
  log_model: false  # whether the final weights are logged as an artifact
  images: 0  # how many scored images to upload with their detections
