"""Sample a scene's layout in ground units: roads, blocks and lots, and then the poses of the labeled objects."""

from dataclasses import dataclass, field
from itertools import pairwise
from random import Random
from typing import Literal, NamedTuple

from skyablate.data.synthetic import OBJECT_SIZES, SCENE_HEIGHT, SCENE_WIDTH
from skyablate.data.synthetic.graphics import Camera, Point, Rect

LANE_WIDTH = 37
SIDEWALK_WIDTH = 28
STALL_WIDTH, STALL_LENGTH = 33, 60
LOT_GAP = 7
# Blocks extend past the viewport, so that no outer sidewalk is visible at the image border.
VIEWPORT_MARGIN = SIDEWALK_WIDTH + 22

# The minimum and maximum count of each class. Long vehicles come first, while the lanes are still empty.
OBJECT_COUNT_RANGES = {"bus": (3, 5), "truck": (3, 5), "van": (4, 6), "car": (8, 15), "pedestrian": (9, 16)}
MIN_OBJECT_COUNT = 25  # pedestrians replace the vehicles that did not fit
MAX_ATTEMPTS = 30
VARIANTS_PER_CLASS = 12
CLEARANCE = 2  # pixels between boxes, and from the image border

LandUse = Literal["building", "park", "pond", "plaza", "parking", "court"]


class Road(NamedTuple):
    rect: Rect
    lane_count: int
    is_main: bool  # main roads run along x, side streets along y
    junctions: tuple[tuple[float, float], ...] = ()  # the x intervals in which side streets join


class Lot(NamedTuple):
    rect: Rect
    land_use: LandUse


class Circle(NamedTuple):
    center: Point
    radius: float


class Zone(NamedTuple):
    """A lane, walkway or parking stall, and the heading of the objects in it."""

    rect: Rect
    heading: float


class SceneObject(NamedTuple):
    class_name: str
    variant: int
    center: Point
    heading: float  # on the ground; 0 faces along x


@dataclass
class Layout:
    roads: list[Road] = field(default_factory=list)
    blocks: list[Rect] = field(default_factory=list)  # including their sidewalks
    lots: list[Lot] = field(default_factory=list)
    stalls: list[Zone] = field(default_factory=list)
    trees: list[Circle] = field(default_factory=list)
    fountains: list[Circle] = field(default_factory=list)


def sample_layout(viewport: Rect, rng: Random) -> Layout:
    layout = Layout()
    bounds = viewport.inset(-VIEWPORT_MARGIN)
    main_roads = _sample_main_roads(viewport, bounds.width, rng)
    edges = [bounds.top, *(y for road in main_roads for y in (road.top, road.bottom)), bounds.bottom]
    street_x = rng.uniform(-0.32, 0.32) * viewport.width
    for top, bottom in zip(edges[::2], edges[1::2], strict=True):
        if rng.random() < 0.35:
            street_x -= rng.uniform(0.35, 0.45) * viewport.width * (1 if street_x > 0 else -1)
        block = Rect(bounds.left, top, bounds.right, bottom)
        if rng.random() < 0.3:
            layout.blocks.append(block)
            continue
        street = Rect(street_x - LANE_WIDTH, top, street_x + LANE_WIDTH, bottom)
        layout.roads.append(Road(street, lane_count=2, is_main=False))
        layout.blocks += [block._replace(right=street.left), block._replace(left=street.right)]
    streets = [road.rect for road in layout.roads]
    for rect in main_roads:
        junctions = {(left, right) for left, top, right, bottom in streets if bottom == rect.top or top == rect.bottom}
        layout.roads.append(Road(rect, round(rect.height / LANE_WIDTH), True, tuple(sorted(junctions))))
    for block in layout.blocks:
        for rect in _subdivide_block(block.inset(SIDEWALK_WIDTH), rng):
            _add_lot(layout, rect, rng)
    return layout


def _sample_main_roads(viewport: Rect, length: float, rng: Random) -> list[Rect]:
    """Return one wide road or, if a block fits between them, possibly two narrow ones, from top to bottom."""
    if viewport.height > 500 and rng.random() < 0.5:
        spacing = rng.uniform(215, 215 + (viewport.height - 450) / 2)
        center_y = rng.uniform(-0.1, 0.1) * viewport.height
        return [Rect.from_center((0, center_y + sign * spacing / 2), length, 2 * LANE_WIDTH) for sign in (-1, 1)]
    lane_count = 4 if viewport.width < 600 else rng.choice((3, 3, 4))
    return [Rect.from_center((0, rng.uniform(-0.2, 0.2) * viewport.height), length, lane_count * LANE_WIDTH)]


def _subdivide_block(rect: Rect, rng: Random) -> list[Rect]:
    if min(rect.width, rect.height) < 12:
        return []
    if rect.height > rect.width:
        return [lot.transpose() for lot in _subdivide_block(rect.transpose(), rng)]
    if rect.width < rng.uniform(150, 250):
        return [rect]
    split_x = rect.left + rng.uniform(0.38, 0.62) * rect.width
    halves = rect._replace(right=split_x - LOT_GAP / 2), rect._replace(left=split_x + LOT_GAP / 2)
    return [lot for half in halves for lot in _subdivide_block(half, rng)]


def _add_lot(layout: Layout, rect: Rect, rng: Random) -> None:
    """Sample a land use that fits into `rect`, and add the lot with its stalls, trees and fountain to `layout`."""
    short_side, long_side = sorted((rect.width, rect.height))
    weights: dict[LandUse, float] = {
        "building": 5 * (short_side > 30),
        "park": 2.4,
        "pond": 0.9 * (short_side > 85),
        "plaza": 1.6 * (short_side > 60),
        "parking": 2.2 * (short_side > STALL_LENGTH + 8 and long_side > 3 * STALL_WIDTH),
        "court": 0.6 * (short_side > 70 and long_side > 1.25 * short_side),
    }
    (land_use,) = rng.choices(list(weights), list(weights.values()))
    layout.lots.append(Lot(rect, land_use))
    if land_use == "parking":
        layout.stalls += _list_stalls(rect)
    elif land_use == "park":
        layout.trees += _sample_trees(rect, rng)
    elif land_use in ("plaza", "pond"):
        for corner in rect.inset(15).corners:
            if rng.random() < 0.55:
                layout.trees.append(Circle(corner, rng.uniform(13, 17)))
        if land_use == "plaza" and short_side > 95:
            layout.fountains.append(Circle(rect.center, 19))


def _list_stalls(rect: Rect) -> list[Zone]:
    """Return a row of parking stalls along one long side of `rect`, or along both if an aisle fits between them."""
    if rect.height > rect.width:
        return [Zone(stall.rect.transpose(), 0) for stall in _list_stalls(rect.transpose())]
    stall_count = int((rect.width - 8) // STALL_WIDTH)
    edges = [rect.center[0] + (index - stall_count / 2) * STALL_WIDTH for index in range(stall_count + 1)]
    tops = [rect.top + 4]
    if rect.height > 2 * STALL_LENGTH + 20:
        tops.append(rect.bottom - 4 - STALL_LENGTH)
    return [Zone(Rect(left, top, right, top + STALL_LENGTH), 90) for top in tops for left, right in pairwise(edges)]


def _sample_trees(rect: Rect, rng: Random) -> list[Circle]:
    trees: list[Circle] = []
    for _ in range(int(rect.width * rect.height / 900)):
        radius = min(rng.uniform(12, 23), rect.width / 2, rect.height / 2)
        center = rect.inset(radius * 0.85).get_point(rng.random(), rng.random())
        if all(abs(complex(*center) - complex(*tree.center)) > 0.8 * (radius + tree.radius) for tree in trees):
            trees.append(Circle(center, radius))
    return trees


def sample_objects(layout: Layout, camera: Camera, rng: Random) -> tuple[SceneObject, ...]:
    """Rejection-sample objects whose boxes lie inside the image and overlap no other box, tree or fountain."""
    lanes, lane_weights = _clip_and_weight_zones(_list_lanes(layout), camera.viewport)
    walkways, walkway_weights = _clip_and_weight_zones(_list_walkways(layout), camera.viewport)
    obstacles = layout.trees + layout.fountains
    occupied_boxes = [camera.project_box(center, (2 * radius,) * 2, -camera.heading) for center, radius in obstacles]
    objects: list[SceneObject] = []

    def sample_pose(class_name: str) -> tuple[Point, float]:
        if class_name == "pedestrian":
            (zone,) = rng.choices(walkways, walkway_weights)
            heading = zone.heading + rng.choice((0, 180)) + rng.uniform(-20, 20)
        elif class_name in ("car", "van") and layout.stalls and rng.random() < 0.45:
            stall = rng.choice(layout.stalls)
            return stall.rect.center, stall.heading + rng.choice((0, 180)) + rng.uniform(-2, 2)
        else:
            (zone,) = rng.choices(lanes, lane_weights)
            heading = zone.heading + rng.uniform(-1.5, 1.5)
        return zone.rect.get_point(rng.random(), rng.random()), heading

    def try_add_object(class_name: str) -> None:
        for _ in range(MAX_ATTEMPTS):
            center, heading = sample_pose(class_name)
            box = camera.project_box(center, OBJECT_SIZES[class_name], heading)
            if _has_clearance(box, occupied_boxes):
                occupied_boxes.append(box)
                objects.append(SceneObject(class_name, rng.randrange(VARIANTS_PER_CLASS), center, heading))
                return

    for class_name, count_range in OBJECT_COUNT_RANGES.items():
        for _ in range(rng.randint(*count_range)):
            try_add_object(class_name)
    for _ in range(MIN_OBJECT_COUNT - len(objects)):
        try_add_object("pedestrian")
    return tuple(objects)


def _has_clearance(box: Rect, occupied_boxes: list[Rect]) -> bool:
    left, top, right, bottom = box.inset(-CLEARANCE)
    if left < 0 or top < 0 or right > SCENE_WIDTH or bottom > SCENE_HEIGHT:
        return False
    return not any(left < x2 and x1 < right and top < y2 and y1 < bottom for x1, y1, x2, y2 in occupied_boxes)


def _list_lanes(layout: Layout) -> list[Zone]:
    """Return the center strip of each lane, with the heading of right-hand traffic."""
    lanes = []
    for (left, top, right, bottom), lane_count, is_main, _ in layout.roads:
        for lane_index in range(lane_count):
            offset = (lane_index + 0.5) * LANE_WIDTH
            is_first_half = lane_index < lane_count // 2
            if is_main:
                lanes.append(Zone(Rect(left, top + offset - 1, right, top + offset + 1), 180 if is_first_half else 0))
            else:
                strip = Rect(left + offset - 1, top + 30, left + offset + 1, bottom - 30)
                lanes.append(Zone(strip, 90 if is_first_half else 270))
    return lanes


def _list_walkways(layout: Layout) -> list[Zone]:
    walkways = [Zone(lot.rect.inset(13), 0) for lot in layout.lots if lot.land_use == "plaza"]
    for block in layout.blocks:
        left, top, right, bottom = block.inset(SIDEWALK_WIDTH / 2)
        walkways += [Zone(Rect(left + 8, y - 1, right - 8, y + 1), 0) for y in (top, bottom)]
        walkways += [Zone(Rect(x - 1, top + 8, x + 1, bottom - 8), 90) for x in (left, right)]
    return walkways


def _clip_and_weight_zones(zones: list[Zone], viewport: Rect) -> tuple[list[Zone], list[float]]:
    """Return the visible parts of `zones`, and as sampling weights their areas, extended by an object's width."""
    zones = [Zone(rect.intersect(viewport.inset(14)), heading) for rect, heading in zones]
    zones = [zone for zone in zones if zone.rect.width > 0 and zone.rect.height > 0]
    return zones, [(rect.width + 15) * (rect.height + 15) for rect, _ in zones]
