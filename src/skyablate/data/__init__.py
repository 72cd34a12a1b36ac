"""Datasets: readers, preprocessing, the image cache and augmentation."""
