"""2D graphics primitives: rectangles, the top-down camera, lighting and a canvas.

Ground coordinates have their origin below the image center, with x along the main roads. A ground unit is one pixel at
zoom 1. Angles are in degrees, clockwise in the image. Colors are RGB.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

import cv2
import numpy as np

from skyablate.data.synthetic import SCENE_HEIGHT, SCENE_WIDTH
from skyablate.records import Pixels

Point = tuple[float, float]
Color = tuple[float, float, float]

FRACTION_BITS = 4  # OpenCV takes subpixel coordinates as fixed-point integers
QUARTER_CIRCLE = np.exp(0.5j * np.pi * np.linspace(0, 1, 7))
# Channel gains for noon, morning, evening and an overcast sky.
DAYLIGHT_GAINS = ((1.03, 1.03, 1.01), (1.0, 1.03, 1.06), (1.07, 1.01, 0.94), (0.98, 1.0, 1.01))
# The fraction of each channel that a full shadow removes. Skylight remains, so shadows are bluish.
SHADOW_ATTENUATION = (1.0, 0.93, 0.72)


class Rect(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    @classmethod
    def from_center(cls, center: Point, width: float, height: float) -> "Rect":
        x, y = center
        return cls(x - width / 2, y - height / 2, x + width / 2, y + height / 2)

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def height(self) -> float:
        return self.bottom - self.top

    @property
    def center(self) -> Point:
        return (self.left + self.right) / 2, (self.top + self.bottom) / 2

    @property
    def corners(self) -> list[Point]:
        """The corners, clockwise from the top left."""
        left, top, right, bottom = self
        return [(left, top), (right, top), (right, bottom), (left, bottom)]

    def get_point(self, x_fraction: float, y_fraction: float) -> Point:
        return self.left + x_fraction * self.width, self.top + y_fraction * self.height

    def inset(self, margin: float) -> "Rect":
        return Rect(self.left + margin, self.top + margin, self.right - margin, self.bottom - margin)

    def translate(self, dx: float, dy: float) -> "Rect":
        return Rect(self.left + dx, self.top + dy, self.right + dx, self.bottom + dy)

    def transpose(self) -> "Rect":
        return Rect(self.top, self.left, self.bottom, self.right)

    def intersect(self, other: "Rect") -> "Rect":
        """Return the intersection. Its width or height is negative if the rectangles are disjoint."""
        left, top, right, bottom = self
        return Rect(max(left, other.left), max(top, other.top), min(right, other.right), min(bottom, other.bottom))


def rotate_point(point: Point, degrees: float) -> Point:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return point[0] * cos - point[1] * sin, point[0] * sin + point[1] * cos


def _compute_rotated_size(width: float, height: float, degrees: float) -> Point:
    """Return the size of the axis-aligned bounding box of a rotated rectangle."""
    cos, sin = map(abs, rotate_point((1, 0), degrees))
    return width * cos + height * sin, width * sin + height * cos


def shade_color(color: Color, gain: float) -> Color:
    """Multiply `color` by a `gain` below 1, or else interpolate toward white by `gain - 1`."""
    red, green, blue = (value * gain if gain < 1 else value + (255 - value) * (gain - 1) for value in color)
    return red, green, blue


@dataclass(frozen=True)
class Camera:
    zoom: float  # pixels per ground unit
    heading: float  # the rotation of the ground in the image

    @property
    def viewport(self) -> Rect:
        """The smallest ground rectangle that covers the image."""
        width, height = _compute_rotated_size(SCENE_WIDTH, SCENE_HEIGHT, self.heading)
        return Rect.from_center((0, 0), width / self.zoom, height / self.zoom)

    def project_point(self, point: Point) -> Point:
        x, y = rotate_point(point, self.heading)
        return x * self.zoom + SCENE_WIDTH / 2, y * self.zoom + SCENE_HEIGHT / 2

    def project_box(self, center: Point, size: Point, heading: float) -> Rect:
        """Return the bounding box, in image pixels, of a ground rectangle of `size` rotated by `heading`."""
        width, height = _compute_rotated_size(*size, heading + self.heading)
        return Rect.from_center(self.project_point(center), width * self.zoom, height * self.zoom)


@dataclass(frozen=True)
class Light:
    direction: Point  # of the shadows on the ground, as a unit vector
    shadow_length: float  # per unit of height
    shadow_opacity: float
    gains: Color

    def compute_shadow_offset(self, height: float) -> Point:
        return self.direction[0] * self.shadow_length * height, self.direction[1] * self.shadow_length * height

    def apply_shadows(self, image: Pixels, mask: Pixels) -> None:
        """Darken `image` (H, W, 3) in place under `mask`, which covers the same region at a lower resolution."""
        attenuation = np.array(SHADOW_ATTENUATION) * self.shadow_opacity
        transmittance = cv2.transform(cv2.GaussianBlur(mask, (3, 3), 0), np.c_[-attenuation, np.full(3, 255)])
        cv2.multiply(image, cv2.resize(transmittance, image.shape[1::-1]), image, scale=1 / 255)


def sample_light(rng: Random) -> Light:
    exposure = rng.uniform(0.96, 1.06)
    red, green, blue = (gain * exposure for gain in rng.choice(DAYLIGHT_GAINS))
    direction = rotate_point((1, 0), 90 * rng.randrange(4) + rng.uniform(20, 70))
    return Light(direction, rng.uniform(0.7, 1.25), rng.uniform(0.3, 0.44), (red, green, blue))


class Canvas:
    """Draws in ground units on `image` (H, W, num_channels): a mask, RGB, or RGBA that is opaque where drawn."""

    def __init__(self, bounds: Rect, zoom: float, num_channels: int = 3, antialias: bool = True) -> None:
        self.bounds, self.zoom = bounds, zoom
        self.image = np.zeros((math.ceil(bounds.height * zoom), math.ceil(bounds.width * zoom), num_channels), np.uint8)
        self._line_type = cv2.LINE_AA if antialias else cv2.LINE_8

    def fill_rect(self, rect: Rect, color: Color) -> None:
        """Fill `rect`, rounded to whole pixels and at least one wide. This is much faster than `fill_polygon`."""
        left, top = map(round, self._to_pixels(rect.left, rect.top))
        right, bottom = map(round, self._to_pixels(rect.right, rect.bottom))
        cv2.rectangle(self.image, (left, top), (max(left, right - 1), max(top, bottom - 1)), (*color, 255), cv2.FILLED)

    def stroke_rect(self, rect: Rect, color: Color, line_width: float) -> None:
        self.fill_rect(rect._replace(bottom=rect.top + line_width), color)
        self.fill_rect(rect._replace(top=rect.bottom - line_width), color)
        self.fill_rect(rect._replace(right=rect.left + line_width), color)
        self.fill_rect(rect._replace(left=rect.right - line_width), color)

    def fill_round_rect(self, rect: Rect, color: Color, radius: float) -> None:
        radius = min(radius, rect.width / 2, rect.height / 2)
        centers = np.array([complex(*corner) for corner in rect.inset(radius).corners])
        arcs = centers[:, None] + radius * np.array([-1, -1j, 1, 1j])[:, None] * QUARTER_CIRCLE
        self.fill_polygon(arcs.view(np.float64).reshape(-1, 2), color)

    def fill_polygon(self, vertices: Sequence[Point] | np.ndarray, color: Color) -> None:
        """Fill the convex polygon of `vertices` (N, 2)."""
        coordinates = (np.asarray(vertices) - self.bounds[:2]) * self.zoom - 0.5
        fixed_point = np.rint(coordinates * 2**FRACTION_BITS).astype(np.int32)
        cv2.fillConvexPoly(self.image, fixed_point, (*color, 255), self._line_type, FRACTION_BITS)

    def fill_circle(self, center: Point, radius: float, color: Color) -> None:
        x, y = (round((coordinate - 0.5) * 2**FRACTION_BITS) for coordinate in self._to_pixels(*center))
        fixed_point_radius = round(radius * self.zoom * 2**FRACTION_BITS)
        cv2.circle(self.image, (x, y), fixed_point_radius, (*color, 255), cv2.FILLED, self._line_type, FRACTION_BITS)

    def _to_pixels(self, x: float, y: float) -> Point:
        return (x - self.bounds.left) * self.zoom, (y - self.bounds.top) * self.zoom
