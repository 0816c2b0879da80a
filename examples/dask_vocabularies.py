"""A Dask DataFrame and adapted Keras layers, as train and test shards with Parquet ids."""

import json
from pathlib import Path

import dask.dataframe as dd
import pandas as pd
from distributed import Client, LocalCluster

import tfrio

NOTES = ["Knee pain, left side.", "Fever and cough", "Follow-up: no pain"]


def load(partition):
    claims = range(1000 * partition, 1000 * partition + 1000)
    return pd.DataFrame(
        {
            "claim": claims,
            "person": [claim // 4 for claim in claims],
            "notes": [NOTES[claim % 3] for claim in claims],
            "code": [f"C{claim % 7}" for claim in claims],
            "label_col": [claim % 2 for claim in claims],
        }
    )


def save_layers():
    """Stands in for the training code that saved the layers. The workers need no Keras."""
    import keras

    layers = {
        "notes": keras.layers.TextVectorization(max_tokens=8, output_sequence_length=8),
        "code": keras.layers.StringLookup(max_tokens=7),
    }
    for name, layer in layers.items():
        layer.adapt(load(0)[name].tolist())
        # Keras leaves an adapted vocabulary out of the config, so it is saved too.
        Path(f"{name}.json").write_text(json.dumps(layer.get_config()))
        Path(f"{name}_words.json").write_text(json.dumps(layer.get_vocabulary()))


def load_layer(name):
    words = json.loads(Path(f"{name}_words.json").read_text())
    return tfrio.from_keras(f"{name}.json", vocabulary=words)


if __name__ == "__main__":
    save_layers()
    loopback = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, **loopback) as cluster, Client(cluster):
        result = tfrio.write(
            dd.from_map(load, range(8)),
            "claims/{split}_partition_{shard}.tfrecord",
            transform={"notes": load_layer("notes"), "code": load_layer("code")},
            rename={"label_col": "label"},
            columns=["notes", "code", "label"],
            schema={"label": "float32"},
            split=tfrio.Split({"train": 0.8, "test": 0.2}, by="person", seed=42),
            sidecar=["person", "claim"],
            sidecar_name="{split}_partition_{shard}.parquet.snappy",
            mode="overwrite",
        )
    print(result)
