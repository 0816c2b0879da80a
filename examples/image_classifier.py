"""An image classifier in PyTorch, on JPEGs of many sizes that are stored in order of class."""

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import nn

import tfrio

SHAPES = ["ellipse", "rectangle", "line"]
rng = np.random.default_rng(0)


def picture(shape):
    size = rng.integers(48, 80, 2)
    image = Image.new("RGB", tuple(size), tuple(rng.integers(0, 80, 3)))
    box = [*size * rng.uniform(0.15, 0.3, 2), *size * rng.uniform(0.7, 0.85, 2)]
    getattr(ImageDraw.Draw(image), shape)(box, fill=tuple(rng.integers(150, 256, 3)), width=4)
    return image


labels = np.arange(len(SHAPES)).repeat(300)
pictures = {"image": [picture(SHAPES[label]) for label in labels], "label": labels}
tfrio.write(pictures, "shapes.tfrecord", schema={"image": "jpeg"}, mode="overwrite")

parts = tfrio.read("shapes.tfrecord").split(tfrio.Split({"train": 0.8, "test": 0.2}))
augmented = {"image": tfrio.Image(size=24, crop="random", flip=True)}
train = parts["train"].batches(32, shuffle="global", transform=augmented).to_torch("label")
centered = {"image": tfrio.Image(size=24, crop="center")}
test = parts["test"].batches(len(parts["test"]), transform=centered).to_torch("label")

torch.manual_seed(0)
torch.set_num_threads(1)
model = nn.Sequential(
    *(nn.Conv2d(3, 8, 3, stride=2), nn.ReLU(), nn.Conv2d(8, 16, 3, stride=2), nn.ReLU()),
    *(nn.Flatten(), nn.Linear(16 * 5 * 5, len(SHAPES))),
)
optimizer = torch.optim.Adam(model.parameters(), 0.003)


def scores(features):
    return model(features["image"].permute(0, 3, 1, 2) / 255)


for epoch in range(1, 9):
    for features, label in train:  # each pass has a new order, and new crops
        optimizer.zero_grad()
        nn.functional.cross_entropy(scores(features), label).backward()
        optimizer.step()
    ((features, label),) = test
    with torch.no_grad():
        loss = nn.functional.cross_entropy(scores(features), label)
        accuracy = (scores(features).argmax(1) == label).float().mean()
    print(f"epoch {epoch}: loss {loss:.4f}, accuracy {accuracy:.0%}")
