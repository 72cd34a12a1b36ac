# HIT-UAV's thermal images (Suo et al. 2023), in the Pascal VOC layout of its directory normal_xml.
_target_: skyablate.data.readers.hit_uav.read
_partial_: true
root: datasets/hit_uav  # where `skyablate data download hit_uav` puts it
val_share: 0.2  # the fraction of images held out for val if the dataset has no such split
split_seed: 0
split_by: sequence  # keeps the frames of a video on one side; `image` samples each image on its own
