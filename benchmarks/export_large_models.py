"""Exports larger networks from PyTorch to ONNX, for benchmarks and for checking the importer.

    pip install torch timm transformers onnx onnxscript onnxruntime
    python benchmarks/export_large_models.py FOLDER [NAME ...]

ResNet-18, ViT-base and Whisper's encoder go through both of PyTorch's exporters. ResNet-50, ViT-base and a YOLO-style
detector are also quantized to int8, as QuantizeLinear and DequantizeLinear pairs. They are calibrated on noise, so
the quantized files serve for timing and for comparing engines, and not for their accuracy.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from onnxruntime import quantization
from torch import nn


def conv(inputs, outputs, kernel=1, stride=1):
    layers = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs), nn.SiLU()
    nn.init.kaiming_normal_(layers[0].weight)
    return nn.Sequential(*layers)


class SplitBlock(nn.Module):
    """Splits its channels, runs one half through residual pairs, and joins every intermediate result."""

    def __init__(self, inputs, outputs, depth=1):
        super().__init__()
        half = outputs // 2
        self.enter, self.leave = conv(inputs, outputs), conv((2 + depth) * half, outputs)
        self.pairs = nn.ModuleList(nn.Sequential(conv(half, half, 3), conv(half, half, 3)) for _ in range(depth))

    def forward(self, x):
        parts = list(self.enter(x).chunk(2, 1))
        for pair in self.pairs:
            parts.append(parts[-1] + pair(parts[-1]))
        return self.leave(torch.cat(parts, 1))


class Detector(nn.Module):
    """A backbone, a feature pyramid and three heads, about the size of a "nano" YOLO. Its weights are random."""

    def __init__(self):
        super().__init__()
        stem = conv(3, 16, 3, 2), conv(16, 32, 3, 2), SplitBlock(32, 32)
        self.fine = nn.Sequential(*stem, conv(32, 64, 3, 2), SplitBlock(64, 64, 2))
        self.middle = nn.Sequential(conv(64, 128, 3, 2), SplitBlock(128, 128, 2))
        self.coarse = nn.Sequential(conv(128, 256, 3, 2), SplitBlock(256, 256), conv(256, 128))
        self.pool, self.pooled, self.grow = nn.MaxPool2d(5, 1, 2), conv(512, 256), nn.Upsample(scale_factor=2)
        self.up = nn.ModuleList([SplitBlock(384, 128), SplitBlock(192, 64)])
        self.shrink = nn.ModuleList([conv(64, 64, 3, 2), conv(128, 128, 3, 2)])
        self.down = nn.ModuleList([SplitBlock(192, 128), SplitBlock(384, 256)])
        self.heads = nn.ModuleList(
            nn.Sequential(conv(width, 96, 3), conv(96, 96, 3), nn.Conv2d(96, 84, 1)) for width in (64, 128, 256)
        )

    def forward(self, x):
        fine = self.fine(x)
        middle = self.middle(fine)
        pools = [self.coarse(middle)]
        for _ in range(3):
            pools.append(self.pool(pools[-1]))
        coarse = self.pooled(torch.cat(pools, 1))
        middle = self.up[0](torch.cat([self.grow(coarse), middle], 1))
        levels = [self.up[1](torch.cat([self.grow(middle), fine], 1))]
        for shrink, block, lateral in zip(self.shrink, self.down, (middle, coarse)):
            levels.append(block(torch.cat([shrink(levels[-1]), lateral], 1)))
        boxes, scores = torch.cat([head(x).flatten(2) for head, x in zip(self.heads, levels)], 2).split([4, 80], 1)
        return boxes, scores.sigmoid()


class FirstOutput(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, x):
        return self.network(x)[0]


def resnet(depth):
    import timm

    return timm.create_model(f"resnet{depth}.a1_in1k", pretrained=True)


def vit():
    from transformers import ViTForImageClassification

    return FirstOutput(ViTForImageClassification.from_pretrained("google/vit-base-patch16-224"))


def whisper_encoder():
    from transformers import WhisperModel

    return FirstOutput(WhisperModel.from_pretrained("openai/whisper-tiny").encoder)


PICTURE = (1, 3, 224, 224)
MODELS = {
    "resnet18": (lambda: resnet(18), PICTURE, ("torchscript", "dynamo")),
    "resnet50": (lambda: resnet(50), PICTURE, ("torchscript", "qdq")),
    "yolo_640": (Detector, (1, 3, 640, 640), ("torchscript", "qdq")),
    "whisper_encoder": (whisper_encoder, (1, 80, 3000), ("torchscript", "dynamo")),
    "vit_base": (vit, PICTURE, ("torchscript", "dynamo", "qdq")),
}


class Noise(quantization.CalibrationDataReader):
    def __init__(self, shape):
        self.feeds = iter([{"input": np.random.default_rng(0).standard_normal(shape, np.float32)}])

    def get_next(self):
        return next(self.feeds, None)


def export(name, folder):
    make, shape, forms = MODELS[name]
    torch.manual_seed(0)
    network, plain = make().eval(), folder / f"{name}_float32.onnx"
    for form in forms:
        path = {"torchscript": plain, "qdq": folder / f"{name}_qdq_int8.onnx"}.get(form)
        path = path or folder / f"{name}_dynamo_float32.onnx"
        if form == "qdq":
            quantization.quantize_static(plain, path, Noise(shape), per_channel=True)
        else:
            options = {"dynamo": True, "verbose": False} if form == "dynamo" else {"dynamo": False, "opset_version": 17}
            torch.onnx.export(network, (torch.randn(shape),), path, input_names=["input"], **options)
        print(path, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="name", help=f"any of {', '.join(MODELS)}; the default is all")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - MODELS.keys():
        parser.error(f"there is no model called {min(unknown)}")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.names or MODELS:
        export(name, arguments.folder)


if __name__ == "__main__":
    main()
