# @package _global_
# YOLOv5's resolution, batch and schedule, which are the values in config.yaml.
{}
