"""A forecaster in PyTorch: four weeks of a store's daily sales predict the week that follows."""

import numpy as np
import pyarrow.compute as pc
import torch
from torch import nn

import tfrio

STORES, DAYS, PAST, FUTURE = 20, 365, 28, 7

rng = np.random.default_rng(0)
store, day = np.divmod(np.arange(STORES * DAYS), DAYS)
weekly = rng.normal(size=(STORES, 7))[store, day % 7]
sales = (weekly + rng.normal(0, 0.2, len(day))).astype(np.float32)
tfrio.write({"store": store, "day": day, "sales": sales}, "sales.tfrecord", mode="overwrite")


def windows(days, **options):
    """No window has two stores, or a day that the filter leaves out."""
    view = tfrio.read("sales.tfrecord").filter(days)
    shape = {"horizon": FUTURE, "targets": "sales", "by": "store", "constants": "store"}
    return view.windows(PAST, **shape, **options).to_torch("sales_target")


train = windows(pc.field("day") < 300, batch_size=128, shuffle="global")
test = windows(pc.field("day") >= 300, batch_size=1000)

torch.manual_seed(0)
torch.set_num_threads(1)
level, linear = nn.Embedding.from_pretrained(torch.zeros(STORES, 1), False), nn.Linear(PAST, FUTURE)
optimizer = torch.optim.Adam([*level.parameters(), *linear.parameters()], 0.002)


def error(features, target):
    return nn.functional.mse_loss(linear(features["sales"]) + level(features["store"]), target)


for epoch in range(1, 6):
    for features, target in train:
        optimizer.zero_grad()
        error(features, target).backward()
        optimizer.step()
    with torch.no_grad():
        print(f"epoch {epoch}: loss {np.mean([error(*batch) for batch in test]):.4f}")
