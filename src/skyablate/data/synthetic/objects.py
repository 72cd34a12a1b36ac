"""Render the labeled objects as sprites, composite them into a scene, and measure their boxes.

Each class has a separate range of colors, because at a quarter of the scene size a detector sees little but color and
length. A sprite faces along x and is centered on the origin.
"""

import math
from collections.abc import Sequence
from functools import cache
from random import Random

import cv2
import numpy as np

from skyablate.data.synthetic import OBJECT_SIZES, SCENE_HEIGHT, SCENE_WIDTH
from skyablate.data.synthetic.graphics import Camera, Canvas, Color, Light, Rect, rotate_point, shade_color
from skyablate.data.synthetic.layout import SceneObject
from skyablate.records import Boxes, Pixels

CAR_COLORS = ((222, 46, 50), (36, 104, 232), (200, 32, 54), (44, 132, 244), (236, 66, 48), (52, 84, 220))
VAN_COLORS = ((248, 248, 246), (240, 245, 252), (252, 248, 238))
CARGO_COLORS = ((24, 190, 150), (30, 196, 176), (40, 190, 124))
CAB_COLORS = ((240, 132, 48), (232, 116, 44))
BUS_COLORS = ((252, 204, 36), (255, 192, 30), (250, 214, 56))
SHIRT_COLORS = ((250, 48, 156), (226, 52, 220), (255, 70, 140), (196, 60, 244))
HAIR_COLORS = ((46, 34, 32), (84, 54, 38), (30, 28, 34))
SKIN_COLORS = ((240, 196, 160), (198, 144, 106), (146, 98, 70))
PANTS_COLOR = (40, 44, 72)
GLASS_COLOR = (32, 44, 62)
HEADLIGHT_COLOR = (255, 246, 214)

OBJECT_HEIGHTS = {"pedestrian": 4.0, "car": 4.0, "van": 5.0, "truck": 6.5, "bus": 6.5}
IMAGE_BOUNDS = Rect(0, 0, SCENE_WIDTH, SCENE_HEIGHT)
SPRITE_ZOOM = 2
SUPERSAMPLING = 3
SPRITE_MARGIN = 2  # transparent ground units, so that resampling antialiases the outline


def draw_objects(image: Pixels, objects: Sequence[SceneObject], camera: Camera, light: Light) -> Boxes:
    """Draw `objects` on `image` (H, W, 3) in place. Return the (N, 4) boxes of their pixels with alpha above 0.5."""
    sprites = [_warp_sprite(scene_object, camera) for scene_object in objects]

    # Shadows come first, so that none covers an object. The margin holds those that extend past the image.
    unit_offset = np.array(rotate_point(light.compute_shadow_offset(camera.zoom), camera.heading))
    margin = math.ceil(np.abs(unit_offset).max() * max(OBJECT_HEIGHTS.values()))
    shadow_mask = np.zeros((SCENE_HEIGHT + 2 * margin, SCENE_WIDTH + 2 * margin), np.uint8)
    for scene_object, (left, top, _, alpha) in zip(objects, sprites, strict=True):
        dx, dy = (margin + round(offset) for offset in unit_offset * OBJECT_HEIGHTS[scene_object.class_name])
        region = shadow_mask[top + dy :, left + dx :][: alpha.shape[0], : alpha.shape[1]]
        np.maximum(region, alpha, out=region)
    visible_mask = shadow_mask[margin:, margin:][:SCENE_HEIGHT, :SCENE_WIDTH]
    light.apply_shadows(image, np.asarray(cv2.resize(visible_mask, None, fx=0.5, fy=0.5), np.uint8))

    boxes = []
    for left, top, rgb, alpha in sprites:
        region = image[top : top + alpha.shape[0], left : left + alpha.shape[1]]
        region[:] = cv2.add(cv2.multiply(region, cv2.cvtColor(255 - alpha, cv2.COLOR_GRAY2RGB), scale=1 / 255), rgb)
        x, y, width, height = cv2.boundingRect(alpha >> 7)
        boxes.append((left + x, top + y, left + x + width, top + y + height))
    return np.array(boxes, np.float64).reshape(-1, 4)


def _warp_sprite(scene_object: SceneObject, camera: Camera) -> tuple[int, int, np.ndarray, np.ndarray]:
    """Return the object's sprite in image coordinates: left, top, premultiplied RGB (H, W, 3) and alpha (H, W)."""
    class_name, variant, center, heading = scene_object
    sprite = _render_sprite(class_name, variant)
    box = camera.project_box(center, OBJECT_SIZES[class_name], heading)
    left, top, right, bottom = map(math.floor, box.inset(-2).intersect(IMAGE_BOUNDS))
    sprite_center = np.array(sprite.shape[1::-1]) / 2 - 0.5
    matrix = cv2.getRotationMatrix2D(tuple(sprite_center), -heading - camera.heading, camera.zoom / SPRITE_ZOOM)
    matrix[:, 2] += np.array(box.center) - (left + 0.5, top + 0.5) - sprite_center
    rgba = cv2.warpAffine(sprite, matrix, (right - left, bottom - top))
    return left, top, cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB), cv2.extractChannel(rgba, 3)


@cache
def _render_sprite(class_name: str, variant: int) -> np.ndarray:
    """Return (H, W, 4) RGBA with premultiplied alpha, at `SPRITE_ZOOM` pixels per ground unit."""
    body = Rect.from_center((0, 0), *OBJECT_SIZES[class_name])
    canvas = Canvas(body.inset(-SPRITE_MARGIN), SPRITE_ZOOM * SUPERSAMPLING, num_channels=4, antialias=False)
    _DRAW_FUNCTIONS[class_name](canvas, body, Random(f"{class_name}/{variant}"))
    return cv2.resize(canvas.image, None, fx=1 / SUPERSAMPLING, fy=1 / SUPERSAMPLING, interpolation=cv2.INTER_AREA)


def _draw_pedestrian(canvas: Canvas, body: Rect, rng: Random) -> None:
    shirt_color, skin_color = rng.choice(SHIRT_COLORS), rng.choice(SKIN_COLORS)
    for x_sign, y_sign in zip((1, -1), rng.choice(((1, -1), (-1, 1))), strict=True):
        canvas.fill_round_rect(Rect.from_center((x_sign * 5.5, y_sign * 3.2), 10, 5), PANTS_COLOR, 2.5)
        canvas.fill_circle((x_sign * 7, -y_sign * 8.6), 2.3, skin_color)
        sleeve = Rect.from_center((x_sign * 2.2, -y_sign * 8.6), 10.5, 5.8)
        canvas.fill_round_rect(sleeve, shade_color(shirt_color, 0.88), 2.9)
    canvas.fill_round_rect(Rect(-6.5, body.top + 0.8, 5.5, body.bottom - 0.8), shirt_color, 6)
    canvas.fill_round_rect(Rect(-4.5, body.top + 3, 2.5, body.bottom - 3), shade_color(shirt_color, 1.15), 3.5)
    canvas.fill_circle((2.4, 0), 3.7, skin_color)
    canvas.fill_circle((0.8, 0), 4, rng.choice(HAIR_COLORS))


def _draw_car(canvas: Canvas, body: Rect, rng: Random) -> None:
    color = rng.choice(CAR_COLORS)
    rear_x = rng.choice((-16, -19))  # of the rear window of a sedan or a hatchback
    _draw_beveled_rect(canvas, body, color, 7.5)
    canvas.fill_round_rect(Rect(rear_x, -9, 11, 9), GLASS_COLOR, 5)
    canvas.fill_round_rect(Rect(rear_x + 4, -7.6, 4.5, 7.6), shade_color(color, 1.14), 3)
    for sign in (-1, 1):
        canvas.fill_polygon([(3, sign * 6), (10, sign * 9), (9, sign * 10), (2, sign * 7.5)], color)
        canvas.fill_polygon([(rear_x + 5, sign * 6), (rear_x, sign * 9), (rear_x + 6, sign * 8)], color)
    if rng.random() < 0.3:
        canvas.fill_round_rect(Rect(-4, -4.5, 1, 4.5), shade_color(color, 0.55), 1)
    _draw_headlights(canvas, body.right - 3, body)


def _draw_van(canvas: Canvas, body: Rect, rng: Random) -> None:
    color = rng.choice(VAN_COLORS)
    _draw_beveled_rect(canvas, body, color, 5.5)
    canvas.fill_round_rect(Rect(10, -11, 19.5, 11), GLASS_COLOR, 4)
    canvas.fill_round_rect(Rect(body.left + 2, -11, 13, 11), color, 2)
    for rib_y in (-6, -2, 2, 6):
        canvas.fill_rect(Rect(body.left + 6, rib_y - 0.4, 6, rib_y + 0.4), shade_color(color, 0.87))
    _draw_headlights(canvas, body.right - 2.4, body)


def _draw_truck(canvas: Canvas, body: Rect, rng: Random) -> None:
    cab_color, cargo_color = rng.choice(CAB_COLORS), rng.choice(CARGO_COLORS)
    cargo = body._replace(right=body.right - 19)
    canvas.fill_rect(body.inset(7), GLASS_COLOR)
    _draw_beveled_rect(canvas, Rect(cargo.right + 2, body.top + 1.5, body.right, body.bottom - 1.5), cab_color, 4.5)
    canvas.fill_round_rect(Rect(body.right - 9, -11, body.right - 3, 11), GLASS_COLOR, 3)
    canvas.fill_round_rect(Rect(cargo.right + 4, -10.5, body.right - 7, 10.5), shade_color(cab_color, 1.15), 2)
    _draw_beveled_rect(canvas, cargo, cargo_color, 1.5)
    for rib_x in range(int(cargo.left) + 4, int(cargo.right) - 3, 5):
        canvas.fill_rect(Rect(rib_x, cargo.top + 3, rib_x + 1.2, cargo.bottom - 3), shade_color(cargo_color, 0.85))


def _draw_bus(canvas: Canvas, body: Rect, rng: Random) -> None:
    color = rng.choice(BUS_COLORS)
    _draw_beveled_rect(canvas, body, color, 5)
    canvas.fill_round_rect(Rect(body.right - 12, -12.5, body.right - 2.5, 12.5), GLASS_COLOR, 4)
    canvas.fill_round_rect(Rect(body.left + 3, -11.5, body.right - 7, 11.5), shade_color(color, 1.1), 3)
    for window_x in range(int(body.left) + 6, int(body.right) - 18, 10):
        for window_y in (-12.6, 12.6):
            canvas.fill_rect(Rect.from_center((window_x + 4, window_y), 8, 1.6), GLASS_COLOR)
    for hatch_x in (-31, 25):
        _draw_beveled_rect(canvas, Rect.from_center((hatch_x, 0), 8, 10), shade_color(color, 1.35), 1.5)
    _draw_beveled_rect(canvas, Rect.from_center((rng.uniform(-10, 4), 0), 20, 14), shade_color(color, 1.45), 3)


def _draw_beveled_rect(canvas: Canvas, rect: Rect, color: Color, radius: float) -> None:
    for margin, gain in ((0, 0.72), (0.7, 0.9), (1.6, 1.0)):
        canvas.fill_round_rect(rect.inset(margin), shade_color(color, gain), max(radius - margin, 0.5))


def _draw_headlights(canvas: Canvas, x: float, body: Rect) -> None:
    for y in (body.top + 5.5, body.bottom - 5.5):
        canvas.fill_round_rect(Rect.from_center((x, y), 2.2, 4.2), HEADLIGHT_COLOR, 1.1)


_DRAW_FUNCTIONS = {
    "pedestrian": _draw_pedestrian,
    "car": _draw_car,
    "van": _draw_van,
    "truck": _draw_truck,
    "bus": _draw_bus,
}
