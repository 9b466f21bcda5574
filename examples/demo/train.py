"""Trains the demo's detector on generated pictures, and writes it as a quantized .tflite file.

    pip install torch ai-edge-litert pillow
    python examples/demo/train.py

It is a small SSD: a stack of convolutions, with box and class heads on two grids of anchors.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from scenes import CLASSES, scene
from torch import nn
from torch.nn import functional
from write_tflite import BOX_SCALES, Layer, write_detector

HEIGHT, WIDTH = 96, 128
# Output channels and stride.
BACKBONE = [(16, 2), (24, 2), (32, 2), (48, 2), (64, 1), (64, 1), (64, 2)]
# The backbone layers that have heads: their stride in the picture, and their anchors' side in pixels.
LEVELS = {5: (16, 24), 6: (32, 44)}
BATCH = 32


class Block(nn.Module):
    """A 3x3 convolution with TFLite's SAME padding, batch normalization and ReLU."""

    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.stride = stride
        self.convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=int(stride == 1), bias=False)
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, x):
        return self.norm(self.convolution(x if self.stride == 1 else functional.pad(x, (0, 1, 0, 1)))).relu()


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        channels = [3] + [outputs for outputs, _ in BACKBONE]
        self.blocks = nn.ModuleList(Block(inputs, *layer) for inputs, layer in zip(channels, BACKBONE))
        self.box_heads = nn.ModuleList(nn.Conv2d(channels[index + 1], 4, 3, padding=1) for index in LEVELS)
        self.class_heads = nn.ModuleList(nn.Conv2d(channels[index + 1], len(CLASSES), 1) for index in LEVELS)
        for head in self.class_heads:
            nn.init.constant_(head.bias, -4)  # Nearly every anchor is background.

    def forward(self, pixels):
        """From uint8 NHWC pixels to box encodings, class logits and each block's output."""
        x, features = (pixels.permute(0, 3, 1, 2).float() - 128) / 128, []
        for block in self.blocks:
            features.append(x := block(x))

        def per_anchor(heads):
            return torch.cat([head(features[i]).flatten(2) for head, i in zip(heads, LEVELS)], 2).transpose(1, 2)

        return per_anchor(self.box_heads), per_anchor(self.class_heads), features


def make_anchors():
    """One row (y, x, height, width) for each cell of each level, in fractions of the picture."""
    rows = [
        (y + stride / 2, x + stride / 2, side, side)
        for stride, side in LEVELS.values()
        for y in range(0, HEIGHT, stride)
        for x in range(0, WIDTH, stride)
    ]
    return (np.array(rows) / [HEIGHT, WIDTH, HEIGHT, WIDTH]).astype(np.float32)


def make_targets(truth, anchors):
    """Each anchor's box encoding and one-hot class. An object claims its best anchor and all that overlap it well."""
    encodings, classes = np.zeros((len(anchors), 4), np.float32), np.zeros((len(anchors), len(CLASSES)), np.float32)
    centres, sizes = anchors[:, :2], anchors[:, 2:]
    for row in truth:
        low, high = row[1:3], row[3:]
        shared = (np.minimum(high, centres + sizes / 2) - np.maximum(low, centres - sizes / 2)).clip(0).prod(1)
        overlap = shared / ((high - low).prod() + sizes.prod(1) - shared)
        claimed = overlap >= min(0.33, overlap.max())
        encoded = np.hstack([((low + high) / 2 - centres) / sizes, np.log((high - low) / sizes)]) * BOX_SCALES
        encodings[claimed], classes[claimed] = encoded[claimed], np.eye(len(CLASSES))[int(row[0])]
    return encodings, classes


def make_data(rng, count, anchors):
    rows = []
    for _ in range(count):
        picture, truth = scene(rng, 2 * HEIGHT, rng.integers(1, 8))
        pixels = np.asarray(picture.resize((WIDTH, HEIGHT), Image.Resampling.BILINEAR))
        rows.append((pixels, *make_targets(truth, anchors)))
    return [torch.from_numpy(np.stack(column)) for column in zip(*rows)]


def loss_of(model, pixels, encodings, classes):
    found_encodings, logits, _ = model(pixels)
    claimed = classes.any(2)
    box_loss = functional.smooth_l1_loss(found_encodings[claimed], encodings[claimed], reduction="sum", beta=0.3)
    entropy = functional.binary_cross_entropy_with_logits(logits, classes, reduction="none")
    focal_loss = (entropy * (logits.sigmoid() - classes).abs()).sum()
    return (0.25 * box_loss + focal_loss) / claimed.sum()


def train(model, data, steps):
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 8e-3, total_steps=steps, pct_start=0.1)
    for step in range(steps):
        chosen = torch.randint(len(data[0]), (BATCH,))
        pixels, encodings, classes = (column[chosen] for column in data)
        pixels = pixels[..., torch.randperm(3)]
        loss = loss_of(model, 255 - pixels if step % 2 else pixels, encodings, classes)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 200 == 0:
            print(f"step {step} of {steps}: loss {loss.item():.3f}", flush=True)


@torch.no_grad()
def export(model, pixels, anchors):
    """The trained model as .tflite bytes, with each tensor's range measured on `pixels`."""
    encodings, logits, features = model.eval()(pixels)

    def layer(convolution, low, high):
        weights, bias = (p.detach().numpy() for p in (convolution.weight.permute(0, 2, 3, 1), convolution.bias))
        return Layer(weights, bias, convolution.stride[0], float(low), float(high))

    folded = [nn.utils.fuse_conv_bn_eval(block.convolution, block.norm) for block in model.blocks]
    backbone = [layer(convolution, 0, output.max()) for convolution, output in zip(folded, features)]
    heads = {
        index: (layer(boxes, encodings.min(), encodings.max()), layer(classes, -8, logits.max()))
        for index, boxes, classes in zip(LEVELS, model.box_heads, model.class_heads)
    }
    return write_detector((HEIGHT, WIDTH), backbone, heads, anchors)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=3200)
    parser.add_argument("--pictures", type=int, default=10000)
    parser.add_argument("--folder", type=Path, default=Path(__file__).parent)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    anchors = make_anchors()
    data = make_data(np.random.default_rng(0), arguments.pictures, anchors)
    model = Detector().to(memory_format=torch.channels_last)
    train(model, data, arguments.steps)
    (arguments.folder / "shapes.tflite").write_bytes(export(model, data[0][:256], anchors))
    (arguments.folder / "labels.txt").write_text("\n".join(CLASSES) + "\n")


if __name__ == "__main__":
    main()
