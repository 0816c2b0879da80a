"""A Dask DataFrame with text and categories, as train and test shards with Parquet ids beside."""

import dask.dataframe as dd
import pandas as pd
from distributed import Client, LocalCluster

import tfrio


def load(partition):
    claims = range(1000 * partition, 1000 * partition + 1000)
    notes = ["Knee pain, left side.", "Fever and cough", "Follow-up: no pain"]
    return pd.DataFrame(
        {
            "claim": claims,
            "person": [claim // 4 for claim in claims],
            "notes": [notes[claim % 3] for claim in claims],
            "code": [f"C{claim % 7}" for claim in claims],
        }
    )


def main():
    frame = dd.from_map(load, range(4))
    # Keras layers that are already adapted can be passed in place of these.
    notes = tfrio.TextVectorization(max_tokens=1000, output_sequence_length=8)
    notes.adapt(frame["notes"])
    notes.save("notes-vocabulary.json")
    codes = tfrio.StringLookup()
    codes.adapt(frame["code"])

    result = tfrio.write(
        frame,
        "claims/{split}/data.tfrecord",
        transform={"notes": notes, "code": codes},
        split=tfrio.Split({"train": 0.8, "test": 0.2}, by="person", seed=42),
        sidecar=["person", "claim"],
        mode="overwrite",
    )
    print(result)


if __name__ == "__main__":
    loopback = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, **loopback) as cluster, Client(cluster):
        main()
