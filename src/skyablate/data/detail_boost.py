"""The multi-scale detail boost of the high-altitude YOLOv5 paper (eq. 6-8), applied before resizing."""

from collections.abc import Sequence

import cv2
import numpy as np

from skyablate.records import Pixels


class DetailBoost:
    """Computes `image + sum(weight * (image - gaussian_blur(image, sigma)))`, clipped to [0, 255]."""

    def __init__(self, sigmas: Sequence[float], weights: Sequence[float]) -> None:
        if len(sigmas) != len(weights) or min(sigmas) <= 0:
            raise ValueError(f"{sigmas=} must be positive and have the same length as {weights=}")
        self.sigmas, self.weights = list(sigmas), list(weights)

    def __call__(self, image: Pixels) -> Pixels:
        float_image = image.astype(np.float32)
        output = float_image * (1 + sum(self.weights))
        for sigma, weight in zip(self.sigmas, self.weights, strict=True):
            cv2.scaleAdd(cv2.GaussianBlur(float_image, (0, 0), sigma), -weight, output, dst=output)
        return output.clip(0, 255).round().astype(np.uint8)
