"""Synthetic aerial street scenes, the built-in demo data. The entry point is `scene.generate_scene`.

This module holds only constants, so that they can be read without importing OpenCV.
"""

# Part of the cache directory's name. Increment it with any change that alters a pixel or a box.
RENDERER_REVISION = 1

# Scales all objects, and the streets with them. Larger objects are easier to learn, but fewer fit into a scene.
OBJECT_SCALE = 1.0

SCENE_WIDTH, SCENE_HEIGHT = 640, 480

# Length and width in ground units. Pedestrians are far oversized: the demo trains at a quarter of the scene size,
# where a pedestrian at true scale would be a single pixel.
OBJECT_SIZES = {"pedestrian": (21, 23), "car": (46, 24), "van": (54, 27), "truck": (72, 30), "bus": (92, 30)}
CLASS_NAMES = tuple(OBJECT_SIZES)
