"""Draw the unlabeled part of a scene: streets, lots, roofs and trees. Muted colors keep the objects distinct."""

from random import Random

import numpy as np

from skyablate.data.synthetic.graphics import Canvas, Color, Light, Point, Rect, rotate_point, shade_color
from skyablate.data.synthetic.layout import LANE_WIDTH, Circle, Layout, Road

ASPHALT_COLORS = ((88, 93, 102), (96, 99, 105), (82, 88, 96), (98, 98, 102))
SIDEWALK_COLORS = ((186, 181, 171), (180, 180, 176), (188, 180, 166))
LAWN_COLORS = ((129, 153, 108), (119, 147, 108), (143, 156, 110))
SUMMER_TREE_COLORS = ((78, 115, 78), (92, 127, 78), (68, 105, 80), (112, 136, 78))
AUTUMN_TREE_COLORS = ((160, 130, 76), (150, 106, 72), (122, 130, 76), (92, 120, 78))
HIP_ROOF_COLORS = ((172, 116, 96), (156, 108, 94), (108, 120, 138), (178, 136, 108), (116, 114, 120))
FLAT_ROOF_COLORS = ((150, 154, 160), (164, 156, 144), (128, 138, 148))
PLAZA_COLORS = ((200, 187, 165), (194, 176, 160), (194, 190, 178))
COURT_COLORS = ((164, 120, 104), (108, 134, 146))
WATER_COLOR = (106, 148, 164)
SAND_COLOR = (190, 180, 150)
SOLAR_PANEL_COLOR = (78, 92, 120)
MARKING_COLOR = (178, 181, 184)
CENTER_LINE_COLOR = (178, 164, 118)
FULL_SHADOW = (255, 255, 255)

CROSSWALK_WIDTH = 26
CURB_RADIUS = 18
SLAB_LENGTH = 28
TREE_HEIGHT = 8


def draw_streets(canvas: Canvas, layout: Layout, rng: Random) -> None:
    asphalt_color, sidewalk_color = rng.choice(ASPHALT_COLORS), rng.choice(SIDEWALK_COLORS)
    canvas.fill_rect(canvas.bounds.inset(-2), asphalt_color)
    for road in layout.roads:
        for marking, color in _list_markings(road, asphalt_color):
            canvas.fill_rect(marking if road.is_main else marking.transpose(), color)
    joint_color = shade_color(sidewalk_color, 0.94)
    for block in layout.blocks:
        canvas.fill_round_rect(block.inset(-1.5), shade_color(asphalt_color, 0.82), CURB_RADIUS + 1.5)
        canvas.fill_round_rect(block, shade_color(sidewalk_color, 1.25), CURB_RADIUS)
        canvas.fill_round_rect(block.inset(3), sidewalk_color, CURB_RADIUS - 3)
        left, top, right, bottom = block.inset(3)
        for x in range(int(left) + 25, int(right) - 15, SLAB_LENGTH):
            canvas.fill_rect(Rect(x, top, x + 1, bottom), joint_color)
        for y in range(int(top) + 25, int(bottom) - 15, SLAB_LENGTH):
            canvas.fill_rect(Rect(left, y, right, y + 1), joint_color)


def _list_markings(road: Road, asphalt_color: Color) -> list[tuple[Rect, Color]]:
    """Return the markings of `road` as if it ran along x. A segment between junctions has a crosswalk at both ends."""
    left, top, right, bottom = road.rect if road.is_main else road.rect.transpose()
    markings = []
    for lane_index in range(road.lane_count):
        center_y = top + (lane_index + 0.5) * LANE_WIDTH
        tire_tracks = Rect(left, center_y - 11, right, center_y + 11)
        markings += [(tire_tracks, shade_color(asphalt_color, 0.965)), (tire_tracks.inset(6), asphalt_color)]
    edges = [left, *(x for junction in road.junctions for x in junction), right]
    for start, stop in zip(edges[::2], edges[1::2], strict=True):
        start, stop = start + 8, stop - 8
        if stop - start < 2 * CROSSWALK_WIDTH + 20:
            continue
        for x in (start, stop - CROSSWALK_WIDTH):
            for y in range(int(top) + 6, int(bottom) - 7, 11):
                markings.append((Rect(x, y, x + CROSSWALK_WIDTH, y + 5), shade_color(MARKING_COLOR, 0.92)))
        start, stop = start + CROSSWALK_WIDTH + 7, stop - CROSSWALK_WIDTH - 7
        divider_y = top + road.lane_count // 2 * LANE_WIDTH
        markings.append((Rect(start, top + 4, start + 3, divider_y), MARKING_COLOR))
        markings.append((Rect(stop - 3, divider_y, stop, bottom - 4), MARKING_COLOR))
        for lane_index in range(1, road.lane_count):
            line_y = top + lane_index * LANE_WIDTH
            if road.lane_count > 2 and line_y == divider_y:
                markings += [(Rect(start, line_y + dy, stop, line_y + dy + 1.5), CENTER_LINE_COLOR) for dy in (-2.5, 1)]
            else:
                dash_starts = range(int(start) + 8, int(stop) - 16, 32)
                markings += [(Rect(x, line_y - 1, x + 16, line_y + 1), MARKING_COLOR) for x in dash_starts]
    return markings


def draw_lots(canvas: Canvas, layout: Layout, rng: Random) -> None:
    """Draw the ground-level features: lawns, ponds, plazas, courts, parking lots and fountains."""
    lawn_color = rng.choice(LAWN_COLORS)
    for rect, land_use in layout.lots:
        if land_use == "plaza":
            _draw_plaza(canvas, rect, rng.choice(PLAZA_COLORS))
        elif land_use == "parking":
            canvas.fill_round_rect(rect, shade_color(rng.choice(ASPHALT_COLORS), 1.1), 4)
        else:
            _draw_lawn(canvas, rect, lawn_color)
        if land_use == "pond":
            _draw_pond(canvas, rect.inset(12), rng)
        elif land_use == "court":
            _draw_court(canvas, rect.inset(7), rng.choice(COURT_COLORS))
    for stall in layout.stalls:
        canvas.stroke_rect(stall.rect.inset(-0.6), shade_color(MARKING_COLOR, 0.9), 1.2)
    for fountain in layout.fountains:
        _draw_fountain(canvas, fountain)


def _draw_lawn(canvas: Canvas, rect: Rect, color: Color) -> None:
    canvas.fill_round_rect(rect, shade_color(color, 0.82), 6)
    canvas.fill_rect(rect.inset(3), color)
    left, top, right, bottom = rect.inset(3)
    for x in range(int(left) + 1, int(right), 24):
        canvas.fill_rect(Rect(x, top, min(x + 12, right), bottom), shade_color(color, 1.045))


def _draw_plaza(canvas: Canvas, rect: Rect, color: Color) -> None:
    canvas.fill_rect(rect, color)
    column_count, row_count, tile_color = round(rect.width / 16), round(rect.height / 16), shade_color(color, 0.955)
    for row in range(row_count):
        for column in range(row % 2, column_count, 2):
            top_left = rect.get_point(column / column_count, row / row_count)
            bottom_right = rect.get_point((column + 1) / column_count, (row + 1) / row_count)
            canvas.fill_rect(Rect(*top_left, *bottom_right), tile_color)
    canvas.stroke_rect(rect, shade_color(color, 0.86), 2)


def _draw_pond(canvas: Canvas, rect: Rect, rng: Random) -> None:
    angles = np.linspace(0, 2 * np.pi, 40, endpoint=False)
    # The amplitudes are small enough that the outline stays convex.
    radii = 0.9 + 0.07 * np.sin(3 * angles + rng.uniform(0, 7)) + 0.04 * np.sin(2 * angles + 1)
    outline = np.c_[np.cos(angles) * rect.width / 2, np.sin(angles) * rect.height / 2] * radii[:, None]
    canvas.fill_polygon(outline * 1.1 + rect.center, SAND_COLOR)
    for scale, gain in ((1, 1.16), (0.88, 1.06), (0.68, 1)):
        canvas.fill_polygon(outline * scale + rect.center, shade_color(WATER_COLOR, gain))
    for _ in range(5):
        ripple_center = rect.get_point(rng.uniform(0.3, 0.7), rng.uniform(0.3, 0.7))
        canvas.fill_rect(Rect.from_center(ripple_center, rng.uniform(5, 12), 1), shade_color(WATER_COLOR, 1.25))


def _draw_court(canvas: Canvas, rect: Rect, color: Color) -> None:
    line_color, court = shade_color(color, 1.5), rect.inset(6)
    canvas.fill_rect(rect, shade_color(color, 0.92))
    canvas.fill_rect(court, color)
    canvas.fill_circle(court.center, 12, line_color)
    canvas.fill_circle(court.center, 10.5, color)
    canvas.stroke_rect(court, line_color, 1.4)
    for start, stop, margin in ((0, 0.17, 0.3), (0, 0.5, 0), (0.83, 1, 0.3)):
        fractions = Rect(start, margin, stop, 1 - margin)
        fractions = fractions if rect.width > rect.height else fractions.transpose()
        canvas.stroke_rect(Rect(*court.get_point(*fractions[:2]), *court.get_point(*fractions[2:])), line_color, 1.4)


def _draw_fountain(canvas: Canvas, fountain: Circle) -> None:
    stone_color, spray_color = shade_color(SAND_COLOR, 1.25), shade_color(WATER_COLOR, 1.25)
    canvas.fill_circle(fountain.center, fountain.radius * 1.08, shade_color(stone_color, 0.75))
    for scale, color in ((1, stone_color), (0.8, WATER_COLOR), (0.42, spray_color), (0.16, stone_color)):
        canvas.fill_circle(fountain.center, fountain.radius * scale, color)


def draw_roofs_and_trees(canvas: Canvas, layout: Layout, light: Light, rng: Random) -> None:
    buildings = [lot.rect.inset(rng.uniform(2, 8)) for lot in layout.lots if lot.land_use == "building"]
    shadow_mask = Canvas(canvas.bounds, canvas.zoom / 3, num_channels=1)
    for building in buildings:
        dx, dy = light.compute_shadow_offset(rng.uniform(14, 25))
        for fraction in (0.25, 0.5, 0.75, 1):
            shadow_mask.fill_rect(building.translate(dx * fraction, dy * fraction), FULL_SHADOW)
    dx, dy = light.compute_shadow_offset(TREE_HEIGHT)
    for (x, y), radius in layout.trees:
        shadow_mask.fill_circle((x + dx, y + dy), radius * 0.85, FULL_SHADOW)
    light.apply_shadows(canvas.image, shadow_mask.image)

    for building in buildings:
        if min(building.width, building.height) < rng.uniform(70, 150):
            _draw_hip_roof(canvas, building, rng.choice(HIP_ROOF_COLORS), light)
        else:
            _draw_flat_roof(canvas, building, rng.choice(FLAT_ROOF_COLORS), light, rng)
    tree_colors = AUTUMN_TREE_COLORS if rng.random() < 0.25 else SUMMER_TREE_COLORS
    for tree in layout.trees:
        _draw_tree(canvas, tree, rng.choice(tree_colors), light, rng)


def _draw_hip_roof(canvas: Canvas, rect: Rect, color: Color, light: Light) -> None:
    def shade_slope(normal: Point) -> Color:
        cosine = normal[0] * light.direction[0] + normal[1] * light.direction[1]
        return shade_color(color, 1 - cosine * (0.24 if cosine > 0 else 0.16))

    ridge_inset = min(rect.width, rect.height) / 2
    eaves, ridge = rect.corners, rect.inset(ridge_inset).corners
    slope_colors = [shade_slope(normal) for normal in ((0, -1), (1, 0), (0, 1), (-1, 0))]
    for index, slope_color in enumerate(slope_colors):
        next_index = (index + 1) % 4
        canvas.fill_polygon([eaves[index], eaves[next_index], ridge[next_index], ridge[index]], slope_color)
    top_color, right_color, bottom_color, left_color = (shade_color(slope_color, 0.93) for slope_color in slope_colors)
    for margin in range(0, int(ridge_inset) - 1, 6):
        left, top, right, bottom = rect.inset(margin)
        canvas.fill_rect(Rect(left, top, right, top + 1), top_color)
        canvas.fill_rect(Rect(right - 1, top, right, bottom), right_color)
        canvas.fill_rect(Rect(left, bottom - 1, right, bottom), bottom_color)
        canvas.fill_rect(Rect(left, top, left + 1, bottom), left_color)
    _draw_roof_fixture(canvas, Rect.from_center(rect.get_point(0.35, 0.4), 7, 7), shade_color(color, 1.3), color, light)


def _draw_flat_roof(canvas: Canvas, rect: Rect, color: Color, light: Light, rng: Random) -> None:
    deck = rect.inset(4)
    canvas.fill_rect(rect, shade_color(color, 1.3))
    canvas.fill_rect(deck, shade_color(color, 0.8))
    canvas.fill_rect(deck.translate(*light.compute_shadow_offset(3)).intersect(deck), color)
    left, top, right, bottom = deck.inset(8)
    split_y = top + rng.uniform(0.35, 0.6) * (bottom - top)
    if rng.random() < 0.6:
        for y in range(int(top), int(split_y) - 8, 17):
            panel_row = Rect(left, y, right, y + 12)
            _draw_roof_fixture(canvas, panel_row, SOLAR_PANEL_COLOR, color, light)
            for x in range(int(left) + 9, int(right) - 3, 9):
                canvas.fill_rect(panel_row._replace(left=x, right=x + 1), shade_color(SOLAR_PANEL_COLOR, 1.22))
    else:
        stairwell = Rect(left, top, left + 0.45 * (right - left), split_y)
        _draw_roof_fixture(canvas, stairwell, shade_color(color, 1.18), color, light)
        canvas.stroke_rect(stairwell.inset(3), shade_color(color, 0.95), 1)
    for fan_index in range(min(rng.randint(1, 4), int((right - left) / 17))):
        center = right - 7 - 17 * fan_index, bottom - 7
        _draw_roof_fixture(canvas, Rect.from_center(center, 12, 12), shade_color(color, 1.3), color, light)
        canvas.fill_circle(center, 3.5, shade_color(color, 0.72))


def _draw_roof_fixture(canvas: Canvas, rect: Rect, color: Color, roof_color: Color, light: Light) -> None:
    canvas.fill_rect(rect.translate(*light.compute_shadow_offset(3)), shade_color(roof_color, 0.75))
    canvas.fill_rect(rect, color)


def _draw_tree(canvas: Canvas, tree: Circle, color: Color, light: Light, rng: Random) -> None:
    """Draw three rings of circles, each smaller, brighter and shifted further toward the sun than the previous one."""
    for scale, lobe_count, gain in ((1, 7, 0.8), (0.76, 5, 1.0), (0.42, 3, 1.13)):
        radius, ring_color = tree.radius * scale, shade_color(color, gain)
        x = tree.center[0] - light.direction[0] * (tree.radius - radius) * 0.55
        y = tree.center[1] - light.direction[1] * (tree.radius - radius) * 0.55
        if lobe_count > 3:
            canvas.fill_circle((x, y), radius * 0.6, ring_color)
        start_angle = rng.uniform(0, 360)
        for lobe_index in range(lobe_count):
            dx, dy = rotate_point((radius * 0.55, 0), start_angle + 360 * lobe_index / lobe_count)
            canvas.fill_circle((x + dx, y + dy), radius * rng.uniform(0.37, 0.48), ring_color)
