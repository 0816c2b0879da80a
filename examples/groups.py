"""One Example for each field, from a CSV file for each of its pixels. Some files are missing."""

from pathlib import Path

import pandas as pd

import tfrio

# The files could as well be in a bucket: "gs://bucket/pixels/0.csv".
Path("pixels").mkdir(exist_ok=True)
listing = pd.DataFrame(
    {
        "field": [7, 7, 7, 8, 8],
        "crop": ["oats", "oats", "oats", "rye", "rye"],
        "uri": [f"pixels/{pixel}.csv" for pixel in range(5)],
    }
)
for pixel, days in enumerate([3, 2, 3, 1]):
    rows = [f"2024-05-{days - day:02},{100 * pixel + day},{day}" for day in range(days)]
    Path(listing["uri"][pixel]).write_text("\n".join(["date,B2,B3", *rows]))

result = tfrio.write_groups(
    listing,
    "groups/fields.tfrecord",
    by="field",
    uri="uri",
    series=["B2", "B3"],
    context=["crop"],
    count="npx",
    prepare=lambda frame: frame.sort_values("date"),
    on_missing="skip",
    mode="overwrite",
)
print(result.skipped)
for record in tfrio.read(result.files):
    print(record["crop"], record["B2"].reshape(record["npx"], -1).tolist(), record["lengths"])
