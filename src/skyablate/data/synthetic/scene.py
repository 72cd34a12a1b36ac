"""Generate one scene, with its image and labels, from its split name and index."""

from dataclasses import dataclass
from functools import cache
from random import Random

import cv2
import numpy as np

from skyablate.data.synthetic import CLASS_NAMES, OBJECT_SCALE, SCENE_HEIGHT, SCENE_WIDTH
from skyablate.data.synthetic.background import draw_lots, draw_roofs_and_trees, draw_streets
from skyablate.data.synthetic.graphics import Camera, Canvas, Light, sample_light
from skyablate.data.synthetic.layout import Layout, SceneObject, sample_layout, sample_objects
from skyablate.data.synthetic.objects import draw_objects
from skyablate.records import Boxes, Labels, Pixels

ZOOM_RANGE = (0.85, 1.2)
MAX_ROTATION = 4  # degrees from the image axes; at more, the boxes of long vehicles would be loose
NOISE_MARGIN = 128  # each scene takes a random crop of one noise texture that is this much larger


@dataclass(frozen=True)
class SceneSpec:
    camera: Camera
    light: Light
    layout: Layout
    objects: tuple[SceneObject, ...]
    background_seed: int


@dataclass(frozen=True)
class Scene:
    image: Pixels  # (SCENE_HEIGHT, SCENE_WIDTH, 3), RGB
    boxes: Boxes  # (N, 4)
    labels: Labels  # (N,), indices into CLASS_NAMES


def generate_scene(split_name: str, index: int) -> Scene:
    return render_scene(sample_scene_spec(split_name, index))


def sample_scene_spec(split_name: str, index: int) -> SceneSpec:
    # Random hashes a string seed with SHA-512, so the sequence is the same in every process.
    rng = Random(f"{split_name}/{index}")
    heading = rng.choice((0, 0, 90, 180, 180, 270)) + rng.uniform(-MAX_ROTATION, MAX_ROTATION)
    camera = Camera(OBJECT_SCALE * rng.uniform(*ZOOM_RANGE), heading)
    layout = sample_layout(camera.viewport, rng)
    objects = sample_objects(layout, camera, rng)
    return SceneSpec(camera, sample_light(rng), layout, objects, rng.getrandbits(32))


def render_scene(spec: SceneSpec) -> Scene:
    rng = Random(spec.background_seed)
    background = Canvas(spec.camera.viewport.inset(-2), spec.camera.zoom)
    draw_streets(background, spec.layout, rng)
    draw_lots(background, spec.layout, rng)
    draw_roofs_and_trees(background, spec.layout, spec.light, rng)
    image = _warp_background(background, spec.camera)
    x, y = rng.randrange(NOISE_MARGIN), rng.randrange(NOISE_MARGIN)
    cv2.addWeighted(image, 1, _generate_noise_texture()[y : y + SCENE_HEIGHT, x : x + SCENE_WIDTH], 1, -128, image)
    boxes = draw_objects(image, spec.objects, spec.camera, spec.light)
    cv2.transform(image, np.diag(spec.light.gains), image)
    labels = [CLASS_NAMES.index(scene_object.class_name) for scene_object in spec.objects]
    return Scene(image, boxes, np.array(labels, np.int64))


def _warp_background(background: Canvas, camera: Camera) -> Pixels:
    origin = -np.array(background.bounds[:2]) * background.zoom - 0.5
    matrix = cv2.getRotationMatrix2D(tuple(origin), -camera.heading, 1)
    matrix[:, 2] += np.array(camera.project_point((0, 0))) - 0.5 - origin
    return np.asarray(cv2.warpAffine(background.image, matrix, (SCENE_WIDTH, SCENE_HEIGHT)), np.uint8)


@cache
def _generate_noise_texture() -> Pixels:
    """Return (H, W, 3) gray noise at four scales with mean 128, which adds texture to the flat colors."""
    rng = np.random.default_rng(0)
    height, width = SCENE_HEIGHT + NOISE_MARGIN, SCENE_WIDTH + NOISE_MARGIN
    texture = np.full((height, width), 128.5, np.float32)
    for cell_size, amplitude in ((1, 1.4), (4, 0.9), (20, 1.0), (80, 2.0)):
        noise = rng.standard_normal((height // cell_size, width // cell_size), np.float32)
        texture += amplitude * cv2.resize(noise, (width, height), interpolation=cv2.INTER_CUBIC)
    return np.repeat(texture.astype(np.uint8)[..., None], 3, axis=2)
