# @package _global_
# Generated aerial scenes; needs no download.
defaults:
  - override /budget: demo

data:
  _target_: skyablate.data.readers.demo.read
  _partial_: true
  scenes: {train: 256, val: 64, test: 64}
