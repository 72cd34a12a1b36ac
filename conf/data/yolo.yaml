# YOLO text labels, with a data.yaml or without, as Roboflow, CVAT, Label Studio and labelImg export them.
_target_: skyablate.data.readers.yolo.read
_partial_: true
root: ???  # the dataset's directory, or its YAML file
names: null  # the classes, in order; by default from data.yaml, classes.txt or obj.names
val_share: 0.2  # the fraction of images held out for val if the dataset has no such split
split_seed: 0
split_by: sequence  # keeps the frames of a video on one side; `image` samples each image on its own
