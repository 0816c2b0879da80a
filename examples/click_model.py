"""A click model in Keras: a filter, a split by user, hashed strings, and a saved position."""

import json
from pathlib import Path

import keras
import numpy as np
import pyarrow.compute as pc

import tfrio

ROWS, BINS = 20_000, 4096

rng = np.random.default_rng(0)
site, ad, price = rng.integers(50, size=ROWS), rng.integers(200, size=ROWS), rng.random(ROWS)
appeal = rng.normal(0, 2, 50)[site] + rng.normal(0, 2, 200)[ad] - price
log = {
    "user": rng.integers(2000, size=ROWS),
    "is_bot": rng.random(ROWS) < 0.1,
    "site": [f"site-{number}" for number in site],
    "ad": [f"ad-{number}" for number in ad],
    "price": price.astype(np.float32),
    "clicked": appeal > rng.logistic(size=ROWS),
}
tfrio.write(log, "clicks/log.tfrecord", shards=4, mode="overwrite")

people = tfrio.read("clicks/log.tfrecord").filter(~pc.field("is_bot"))
parts = people.split(tfrio.Split({"train": 0.9, "test": 0.1}, by="user"))
hashed = {"site": tfrio.Hashing(BINS), "ad": tfrio.Hashing(BINS)}
train = parts["train"].batches(256, shuffle="global", epochs=None, transform=hashed)
test = parts["test"].batches(256, transform=hashed)

keras.utils.set_random_seed(0)
inputs = {name: keras.Input((), dtype="int64", name=name) for name in hashed}
inputs["price"] = keras.Input((), name="price")
effects = [keras.layers.Embedding(BINS, 1)(inputs[name]) for name in hashed]
effects.append(keras.layers.Dense(1)(keras.layers.Reshape((1,))(inputs["price"])))
model = keras.Model(inputs, keras.layers.Add()(effects))
model.compile(keras.optimizers.Adam(0.03), keras.losses.BinaryCrossentropy(from_logits=True))


class SavePosition(keras.callbacks.Callback):
    """Keras reads ahead of the model, so the loader has to be told how many steps were used."""

    steps = 0

    def on_train_batch_end(self, batch, logs):
        self.steps += 1

    def on_epoch_end(self, epoch, logs):
        Path("clicks/position.json").write_text(json.dumps(train.state_dict(steps=self.steps)))
        print(f"step {self.steps}: loss {logs['val_loss']:.4f}")


def for_keras(loader):
    dataset = loader.to_tensorflow(label="clicked")
    return dataset.map(lambda features, label: ({name: features[name] for name in inputs}, label))


model.fit(
    for_keras(train),
    validation_data=for_keras(test),
    epochs=5,
    steps_per_epoch=30,
    callbacks=[SavePosition()],
    shuffle=False,  # the loader does it
    verbose=0,
)
