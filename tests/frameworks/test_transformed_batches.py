"""Both frameworks get the loader's NumPy batches, under every stage and transform."""

import io

import keras
import numpy as np
import PIL.Image
import pyarrow.compute as pc
import pytest
import tensorflow as tf
import torch
from torch.utils.data import DataLoader

import tfrio

pytestmark = pytest.mark.framework

HASH, WORDS = tfrio.Hashing(10), tfrio.TextVectorization(vocabulary=["a", "b"])


def jpeg(number):
    PIL.Image.new("RGB", (12, 10 + number % 3), (number, 0, 0)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path, rows = tmp_path_factory.mktemp("data") / "data.tfrecord", range(41)
    columns = {
        "id": rows,
        "x": np.arange(123, dtype=np.float32).reshape(41, 3),
        "ids": [list(range(1, 1 + n % 9)) for n in rows],
        "site": [f"s{n // 15}" for n in rows],
        "text": ["a b " * (n % 7) for n in rows],
        "image": [jpeg(n) for n in rows],
        "time": np.arange(41).astype("datetime64[s]"),
    }
    tfrio.write(columns, path, shards=2)
    return lambda *names: tfrio.read(path, columns=names)


def plain(value):
    if isinstance(value, dict):
        return {name: plain(member) for name, member in value.items()}
    if isinstance(value, list | tuple):
        return [plain(member) for member in value]
    if isinstance(value, tfrio.Ragged | tf.RaggedTensor):
        return plain(value.to_list())
    if isinstance(value, tf.Tensor | torch.Tensor | np.ndarray):
        array = np.asarray(value)
        return plain((array.view(np.int64) if array.dtype.kind == "M" else array).tolist())
    return value.encode() if isinstance(value, str) else value


def to_bytes(texts):
    return [list(text.encode()) for text in texts]


def with_function(function, *names, size=4):
    return lambda read: read(*names).batches(size, transform=function)


LOADERS = {
    "view": lambda r: r("id", "site").filter(pc.field("id") > 9).batches(8, shuffle="global"),
    "empty": lambda r: r("id", "site").select([]).batches(8, transform={"site": HASH}),
    "hashing": with_function({"site": HASH, "ids": HASH}, "site", "ids", "time"),
    "tokens": lambda r: r("text").batches(8, transform={"text": WORDS}, pad="longest"),
    "images": with_function({"image": tfrio.Image(8, crop="random", flip=True)}, "image"),
    "any size": with_function({"image": [tfrio.Image(), lambda a: a / 255]}, "image", size=1),
    "lists": with_function({"text": to_bytes}, "text", size=1),
    "noise": with_function(lambda b, rng: {**b, "x": rng.normal(b["x"])}, "x", "site", "time"),
    "tuple": with_function(lambda b: ({"x": b["x"], "ids": b["ids"]}, b["id"]), "x", "ids", "id"),
    "bare": with_function(lambda b: b["x"], "x"),
    "own padding": with_function(lambda b: {"ids": WORDS(b["text"]).to_padded()}, "text"),
    "own lists": with_function(
        lambda b: {"site": [s.upper() for s in b["site"]], "bytes": to_bytes(b["site"])}, "site"
    ),
    "buckets": lambda r: r("ids").batches(8, bucket_by="ids", pad="longest", pad_multiple=4),
    "packed text": lambda r: r("text").batches(4, transform={"text": to_bytes}, pack={"text": 16}),
    "best fit": lambda r: r("ids").batches(4, pack={"ids": 16}, packing="best_fit", shuffle=True),
    "mixture": lambda r: tfrio.mix([r("site"), r("site")], [1, 2], source_column="n").batches(8),
    "windows": lambda r: r("x", "site", "ids").windows(
        4, batch_size=5, by="site", horizon=2, constants="site", transform={"site": HASH}
    ),
    "along": lambda r: r("ids", "site").windows(3, batch_size=5, along="ids", horizon=1),
}


@pytest.mark.parametrize("name", LOADERS)
def test_the_same_values(read, name):
    expected = plain(list(iter(LOADERS[name](read))))
    assert bool(expected) == (name != "empty")
    assert [plain(batch) for batch in LOADERS[name](read).to_tensorflow()] == expected
    batches = DataLoader(LOADERS[name](read).to_torch(), batch_size=None)
    assert [plain(batch) for batch in batches] == expected


def test_lists_from_a_function_are_ragged_in_every_batch(read):
    assert {type(batch["text"]) for batch in LOADERS["lists"](read)} == {tfrio.Ragged}


def test_pytorch_takes_whatever_a_function_makes(read):
    def function(batch):
        return {"x": torch.from_numpy(batch["x"]).bfloat16(), "rows": len(batch["x"]), "y": None}

    features, label = next(iter(read("x").batches(4, transform=function).to_torch("rows")))
    assert (features["x"].dtype, features["y"], label) == (torch.bfloat16, None, 4)


@pytest.mark.parametrize("adapter", ["to_torch", "to_tensorflow"])
def test_a_label_must_be_in_the_transformed_batch(read, adapter):
    with pytest.raises(tfrio.SchemaError, match="label"):
        getattr(LOADERS["own padding"](read), adapter)("text")
    with pytest.raises(TypeError, match="returns a dict"):
        getattr(LOADERS["tuple"](read), adapter)("id")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x: {"x": x.astype(int)}, "the dtype float32 at first, but now int64"),
        (lambda x: {"x": x[:, :2]}, "pad to a fixed length"),
        (lambda x: {"x": x, "y": x}, "at first, but now ..x., .y.."),
    ],
)
def test_tensorflow_never_casts_a_batch_that_is_unlike_the_first(read, change, words):
    loader = read("x").batches(2, transform=lambda b: change(b["x"]) if b["x"][0, 0] > 99 else b)
    with pytest.raises(tf.errors.OpError, match=words):
        list(loader.to_tensorflow())


class Recorder(keras.Model):
    def call(self, x):
        return x

    def train_step(self, data):
        return {"sum": tf.reduce_sum(data[0])}


def steps_of_fit(model, dataset, epochs):
    steps = []
    counter = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda _, logs: steps.append(0),
        on_train_batch_end=lambda _, logs: steps.append(steps.pop() + 1),
    )
    model.fit(dataset, epochs=epochs, shuffle=False, verbose=0, callbacks=[counter])
    return steps


def test_a_resumed_pass_never_shortens_the_later_epochs_of_keras(read):
    def resumed(is_late=False):
        loader = read("x", "id").batches(4, shuffle="global", transform=lambda b: (b["x"], b["id"]))
        early = loader.to_tensorflow()
        loader.load_state_dict(loader.state_dict(steps=8))
        return early if is_late else loader.to_tensorflow()

    model = Recorder()
    model.compile()
    assert steps_of_fit(model, resumed().prefetch(1), epochs=3) == [3, 11, 11]
    with pytest.raises(tf.errors.OpError, match="before to_tensorflow"):
        list(resumed(is_late=True))
    dataset = resumed()
    assert [sum(1 for _ in dataset) for _ in range(2)] == [3, 11]


def test_keras_gets_every_batch_of_a_packed_mixture_or_is_refused(read):
    def loader(shuffle):
        mixture = tfrio.mix([read("ids"), read("ids")], weights=[2, 1])
        options = {"pack": {"ids": 8}, "transform": lambda b: (b["ids"], b["ids"])}
        return mixture.batches(2, shuffle=shuffle, **options)

    model = Recorder()
    model.compile()
    with pytest.raises(tf.errors.OpError, match="give fit.. a steps_per_epoch"):
        steps_of_fit(model, loader(True).to_tensorflow(), epochs=2)
    with pytest.raises(tfrio.TfrioError, match="give fit.. a steps_per_epoch"):
        loader(True).to_keras()
    assert steps_of_fit(model, loader("global").to_keras(), 3) == [len(loader("global"))] * 3


@pytest.mark.parametrize(
    "options", [{"shuffle": "global"}, {"shuffle": True}, {"shuffle": True, "bucket_by": "ids"}]
)
def test_a_keras_callback_saves_the_exact_position(read, options):
    def loader():
        def noisy(batch, rng):
            return rng.normal(batch["x"]).astype(np.float32), batch["id"]

        return read("x", "id", "ids").batches(4, epochs=None, transform=noisy, **options)

    def fit(loader, epochs):
        sums, states, model = [], [], Recorder()

        def after_step(_, logs):
            sums.append(float(logs["sum"]))
            states.append(loader.state_dict(steps=len(sums)))

        model.compile()
        model.fit(
            loader.to_tensorflow().prefetch(5),
            epochs=epochs,
            steps_per_epoch=8,
            callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=after_step)],
            shuffle=False,
            verbose=0,
        )
        return sums, states

    sums, states = fit(loader(), 3)
    resumed = loader()
    resumed.load_state_dict(states[12])
    later_sums, later_states = fit(resumed, 1)
    assert later_sums == sums[13:21]
    assert later_states[-1]["steps"] == 21
