# COCO JSON, as COCO itself, Roboflow, CVAT and Label Studio export it.
_target_: skyablate.data.readers.coco.read
_partial_: true
root: ???  # the dataset's directory, or one JSON file
val_share: 0.2  # the fraction of images held out for val if the dataset has no such split
split_seed: 0
split_by: sequence  # keeps the frames of a video on one side; `image` samples each image on its own
