"""Runs in tfx-bsl's own environment: for each path on its input, writes it and prints the time."""

import sys
import time

import data
import tensorflow as tf
from tfx_bsl.coders.example_coder import RecordBatchToExamplesEncoder

workload, rows = sys.argv[1], int(sys.argv[2])
# Conversion to Arrow is not timed.
table = data.as_arrow(data.sliced(data.array(rows)) if workload == "array" else data.mixed(rows))
encoder = RecordBatchToExamplesEncoder()
for line in sys.stdin:
    start = time.perf_counter()
    with tf.io.TFRecordWriter(line.strip()) as writer:
        for batch in table.to_batches(4096):
            for record in encoder.encode(batch):
                writer.write(record)
    print(time.perf_counter() - start, flush=True)
