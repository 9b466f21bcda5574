"""Generates pictures of coloured shapes, each with its true boxes. As a script, it writes the demo's picture."""

import colorsys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

CLASSES = ["circle", "square", "triangle", "star"]
ASPECT = 4 / 3

# The distance of each corner from the centre, going round once.
_RADII = {"circle": [1] * 64, "square": [1] * 4, "triangle": [1] * 3, "star": [1, 0.48] * 5}


def scene(rng, height, count):
    """A picture with up to `count` shapes, and a row (class, ymin, xmin, ymax, xmax) for each, in fractions."""
    size = np.array([round(height * ASPECT), height])
    picture = _background(rng, tuple(size))
    draw = ImageDraw.Draw(picture)
    placed, truth = [], []
    for _ in range(4 * count):
        kind = rng.integers(len(CLASSES))
        radius = rng.uniform(0.11, 0.26) * height
        centre = rng.uniform(radius, size - radius)
        if len(placed) == count or any(np.hypot(*(centre - at)) < 0.9 * (radius + reach) for at, reach in placed):
            continue
        corners = centre + radius * _outline(rng, _RADII[CLASSES[kind]])
        draw.polygon(corners.ravel().tolist(), _contrasting_colour(rng, picture.getpixel(tuple(centre.astype(int)))))
        placed.append((centre, radius))
        truth.append([kind, *(corners.min(0) / size)[::-1], *(corners.max(0) / size)[::-1]])
    return picture, np.array(truth, np.float32).reshape(-1, 5)


def _outline(rng, radii):
    angles = rng.uniform(0, 2 * np.pi) + np.linspace(0, 2 * np.pi, len(radii), endpoint=False)
    return np.array(radii)[:, None] * np.stack([np.cos(angles), np.sin(angles)], axis=1)


def _background(rng, size):
    """Soft blotches around one colour, crossed by a few lines."""
    cells = rng.integers(2, 9)
    blotches = rng.uniform(30, 225, 3) + rng.normal(0, rng.uniform(4, 28), (cells, cells, 3))
    picture = Image.fromarray(blotches.clip(0, 255).astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)
    for _ in range(rng.integers(4)):
        ends = (rng.uniform(-0.2, 1.2, (2, 2)) * size).ravel().tolist()
        ImageDraw.Draw(picture).line(ends, tuple(rng.integers(256, size=3).tolist()), max(size[1] // 96, 1))
    return picture


def _contrasting_colour(rng, behind):
    while True:
        colour = 255 * np.array(colorsys.hsv_to_rgb(rng.random(), rng.uniform(0.3, 1), rng.uniform(0.35, 1)))
        if np.linalg.norm(colour - behind) > 110:
            return tuple(colour.astype(int).tolist())


if __name__ == "__main__":
    large, _ = scene(np.random.default_rng(73), 960, 6)
    large.resize((640, 480), Image.Resampling.LANCZOS).save(Path(__file__).with_name("scene.jpg"), quality=92)
