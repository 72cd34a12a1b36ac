# Pascal VOC XML, as the devkit, Roboflow, CVAT, Label Studio and labelImg export it.
_target_: skyablate.data.readers.voc.read
_partial_: true
root: ???
names: null  # the classes, in order; by default from labelmap.txt or classes.txt, or else sorted by name
val_share: 0.2  # the fraction of images held out for val if the dataset has no such split
split_seed: 0
split_by: sequence  # keeps the frames of a video on one side; `image` samples each image on its own
