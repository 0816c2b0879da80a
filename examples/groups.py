"""One Example for each field, from a CSV file for each of its pixels. Some files are missing."""

from pathlib import Path

import pandas as pd

import tfrio

BANDS = ["B2", "B3", "B4", "B5", "B6", "B7", "B8", "B8A", "B11", "B12"]

# The files could as well be in a bucket: "gs://bucket/pixels/0.csv".
Path("pixels").mkdir(exist_ok=True)
listing = pd.DataFrame(
    {
        "field": [7, 7, 7, 8, 8],
        "FS_crop": [3, 3, 3, 5, 5],
        "uri": [f"pixels/{pixel}.csv" for pixel in range(5)],
    }
)
for pixel, days in enumerate([3, 2, 3, 1]):
    values = {band: [100 * pixel + day + i for day in range(days)] for i, band in enumerate(BANDS)}
    dates = [f"2024-05-{days - day:02}" for day in range(days)]
    pd.DataFrame({"date": dates, **values}).to_csv(listing["uri"][pixel], index=False)

result = tfrio.write_groups(
    listing,
    "groups/fields.tfrecord",
    by="field",
    series=BANDS,
    context="FS_crop",
    count="npx",
    prepare=lambda frame: frame.sort_values("date"),
    rename={"FS_crop": "label"},
    on_missing="skip",
    mode="overwrite",
)
print(result.skipped)
for record in tfrio.read(result.files):
    print(record["label"], record["B2"].reshape(record["npx"], -1).tolist(), record["lengths"])
