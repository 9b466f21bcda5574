"""The demo's detector and picture, and a way to call the command line."""

from pathlib import Path

from click.testing import CliRunner

from ulna.cli import main

ROOT = Path(__file__).parents[2]
DEMO = ROOT / "examples" / "demo"
DETECTOR, SCENE, LABELS = DEMO / "shapes.tflite", DEMO / "scene.jpg", DEMO / "labels.txt"
SHAPES_IN_SCENE = ["circle", "circle", "square", "square", "star", "triangle"]


def ulna_command(*arguments, status=0):
    """Any exception that the command does not turn into a message fails the test."""
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result
