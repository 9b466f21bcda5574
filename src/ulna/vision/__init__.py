"""Pictures in, and labels, boxes and masks out. The public surface is the names in `__all__`."""

from ulna.vision.drawing import draw_detections, draw_segmentation
from ulna.vision.labels import read_labels
from ulna.vision.pictures import open_picture
from ulna.vision.preprocess import Prepared, prepare
from ulna.vision.results import Category, Detection, Segmentation
from ulna.vision.tasks import classify, detect, segment

__all__ = [
    "Category",
    "Detection",
    "Prepared",
    "Segmentation",
    "classify",
    "detect",
    "draw_detections",
    "draw_segmentation",
    "open_picture",
    "prepare",
    "read_labels",
    "segment",
]
