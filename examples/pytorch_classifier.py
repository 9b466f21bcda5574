"""Exports a PyTorch classifier to ONNX, and runs it on a photo with Ulna.

    pip install timm onnxscript
    python examples/pytorch_classifier.py photo.jpg

It prints the five likeliest ImageNet classes, with PyTorch's own answer beside Ulna's.
"""

import argparse
import tempfile
from pathlib import Path

import timm
import torch
from PIL import Image, ImageOps

import ulna


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photo", type=Path)
    parser.add_argument("--model", default="resnet18.a1_in1k", help="a timm model with ImageNet's 1,000 classes")
    parser.add_argument("--torchscript", action="store_true", help="use PyTorch's older exporter")
    arguments = parser.parse_args()
    try:
        photo = ImageOps.exif_transpose(Image.open(arguments.photo)).convert("RGB")
    except OSError as error:
        parser.error(str(error))

    network = timm.create_model(arguments.model, pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    batch = prepare(photo)[None]

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "classifier.onnx"
        torch.onnx.export(network, (batch,), path, output_names=["logits"], dynamo=not arguments.torchscript)
        logits = ulna.load(path).run(batch.numpy())["logits"]

    with torch.no_grad():
        found, expected = torch.from_numpy(logits)[0].softmax(0), network(batch)[0].softmax(0)
    classes = timm.data.ImageNetInfo()
    print("  Ulna  PyTorch")
    for index in found.topk(5).indices.tolist():
        print(f"{found[index]:6.1%}  {expected[index]:7.1%}  {classes.index_to_description(index)}")


if __name__ == "__main__":
    main()
