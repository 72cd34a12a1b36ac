# Patches cropped around objects, with rare classes oversampled.
side: 512  # of a sample, and so of the largest object that is seen whole
patch: 128  # the smallest side into which a sample is quartered
undivided: 0.25  # the fraction of samples that are one patch, which matches what global pooling receives in evaluation
frozen_norms: 0.2  # the final fraction of a run in which batch norms use their running statistics, as in evaluation
on_objects: 0.8  # the fraction of patches positioned on an object; the others are positioned at random
rarity: 0.5  # an object is sampled with weight 1 / (its class's count)^rarity
