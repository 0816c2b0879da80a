"""One writing call: its outputs, its transaction, what it resumes from, and its result."""

from __future__ import annotations

import functools
import itertools
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from tfrio.errors import warn
from tfrio.parallel import Threads
from tfrio.progress import Progress
from tfrio.schema.feature import Schema, schema_from_json, schema_to_json
from tfrio.storage.sets import naming
from tfrio.storage.sets.manifest import Manifest, Shard
from tfrio.storage.sets.output import Output
from tfrio.storage.sets.staging import Receipt
from tfrio.storage.sets.transaction import Transaction, resume_refused
from tfrio.storage.stores.base import Location, Upload
from tfrio.storage.stores.local import OpenFile
from tfrio.storage.stores.paths import Locator, is_open_file, natural_key, path_text, redacted
from tfrio.storage.tfrecord.deflate import choose_compression
from tfrio.storage.tfrecord.scan import RecordFile
from tfrio.writing.encode import Plan
from tfrio.writing.inference.names import check_names
from tfrio.writing.inference.types import Inference
from tfrio.writing.options import Options
from tfrio.writing.pipeline import Pipeline, Position
from tfrio.writing.result import Skip, WriteResult
from tfrio.writing.sink import ShardRules, ShardSink, range_end
from tfrio.writing.sources.base import Source, digest, function_identity


def _targets(path: Any, options: Options) -> list[Location]:
    text, locate = path_text(path), Locator(options.storage_options)
    if ("{split}" in text) != (options.split is not None):
        raise ValueError(
            f"split= and '{{split}}' in the path go together, but the path is {redacted(text)!r} "
            f"and split is {options.split!r}; write to a path like 'out/{{split}}/data.tfrecord'"
        )
    if text.endswith(("/", "\\")):
        raise IsADirectoryError(f"{redacted(text)} is a folder; name a file in it")
    names = options.split.fractions if options.split else [""]
    targets = [locate(text.replace("{split}", name)) for name in names]
    if naming.PLACEHOLDER.search(targets[0].parent.path):
        raise ValueError("{shard} and {num_shards} can only be in the name of the file")
    fields = naming.fields_in(naming.PLACEHOLDER.sub("", redacted(text).replace("{split}", "")))
    if fields:
        warn(
            f"{fields[0]} in {redacted(text)!r} is not filled in, and becomes part of the name; "
            "the fields that a path may hold are {shard}, {num_shards} and {split}"
        )
    return targets


def _warn_of_order(shard_names: list[str]) -> None:
    sidecars = list(map(naming.sidecar_name, shard_names))
    for first, second in itertools.pairwise(sidecars):
        if second < first:
            warn(
                f"{second} sorts before {first}, so reading the sidecar folder as a whole gives "
                "its rows in another order than the records; pad the number, as in "
                "{shard:05d}, or read the sidecars one by one in the order of the shards"
            )
            return


class Job:
    """Call `begin`, then `commit`. Whatever is raised from `begin` on, call `fail`.

    Args:
        partitioned: The source cuts its own shards, however few options ask for them.
    """

    def __init__(
        self, path: Any, options: Options, source: Source, partitioned: bool = False
    ) -> None:
        self.options, self.source, self.plan = options, source, Plan.of(options)
        if options.shards and source.length is None:
            raise ValueError(
                "shards= needs an input of known length, and this one has none; "
                "use max_shard_bytes or max_shard_records"
            )
        self.sharded = bool(options.shards or options.rolls or partitioned)
        self._file = self._open_file(path) if is_open_file(path, "write") else None
        self._targets = [] if self._file else _targets(path, options)
        name = self._file.name if self._file else self._targets[0].name
        # A file object that compresses, such as gzip.open's, has a name that says so too.
        wraps = self._file is not None and hasattr(path, "fileobj")
        compression = choose_compression(options.compression, "" if wraps else name)
        self.rules = ShardRules(
            compression,
            options.compression_level,
            options.max_shard_bytes,
            options.max_shard_records,
            options.sidecar,
        )
        if not self._file:
            self._check_names(name)
        self._identity = self._make_identity()
        self.transaction = Transaction(self._targets, options.mode, options.fsync, self._identity)
        self.progress = Progress(options.progress, "Writing", source.length)
        self._threads = Threads(options.workers)
        self._upload: Upload | None = None
        self._sinks: list[ShardSink] = []
        self._saved_state: Any = None
        self._pid = os.getpid()

    def _open_file(self, file: Any) -> OpenFile:
        options = self.options
        if self.sharded or options.split or options.sidecar or options.mode == "resume":
            raise ValueError("shards, splits, sidecars and resume need a path, not an open file")
        return OpenFile(file)

    def _check_names(self, name: str) -> None:
        try:
            names = self._shard_names(naming.ShardNames(name), 2 if self.sharded else 1)
        except ValueError as error:
            raise ValueError(f"the path's format is not valid: {error}") from None
        if len(set(names)) < len(names):
            raise ValueError(f"the name {name!r} needs {{shard}}, to tell the shards apart")
        if self.options.sidecar and len(set(map(naming.sidecar_name, names))) < len(names):
            raise ValueError(
                f"with a sidecar, {{shard}} must come before the extension in {name!r}"
            )
        if self.options.sidecar and self.options.shards:
            _warn_of_order(self._known_names(naming.ShardNames(name)))

    def _known_names(self, names: naming.ShardNames) -> list[str]:
        """The names that shards will have, as far as that is certain before any is written."""
        if self.options.shards or not self.sharded:
            return self._shard_names(names, self.options.shards or 1)
        first = self._shard_names(names, 1)
        return first if first[0] == self._shard_names(names, 2)[0] else []

    def _shard_names(self, names: naming.ShardNames, count: int) -> list[str]:
        return names.names(count, sharded=self.sharded, counted=not self.options.rolls)

    def _make_identity(self) -> dict[str, Any]:
        options, split = self.options, self.options.split
        identity = {
            "the number of items": self.source.length,
            "schema": digest(schema_to_json(options.schema)) if options.schema else None,
            "columns": options.columns and digest(options.columns),
            "transform": function_identity(options.transform),
            "compression": self.rules.compression,
            "compression_level": self.rules.compression and options.compression_level,
            "shards": options.shards,
            "max_shard_bytes": options.max_shard_bytes,
            "max_shard_records": options.max_shard_records,
            "split": split and [list(split.fractions.items()), split.by, split.seed],
            "sidecar": options.sidecar or None,
            **self.source.identity(),
        }
        return dict(json.loads(json.dumps({k: v for k, v in identity.items() if v is not None})))

    def begin(self) -> WriteResult | None:
        """Take the outputs. Returns the result at once if the job is already finished."""
        if self._file is None:
            names = [self._known_names(output.names) for output in self.transaction.outputs]
            self.transaction.begin(self.options.manifest, names)
        if not self.transaction.finished:
            return None
        manifests = [output.manifest or _counted(output) for output in self.transaction.outputs]
        return self._result(manifests, schema_from_json(manifests[0].schema), [])

    def pipeline(self, seeds: Mapping[str, str] | None = None) -> Pipeline:
        """The pipeline of a source that is read here, in order, placed after any kept shards."""
        if self._sinks:
            self._start_over()
        inference, start = Inference(self.plan, seeds), Position()
        outputs = self.transaction.outputs
        if self.transaction.state is not None:
            kept = [_unbroken(output.kept) for output in outputs]
            rows = max((receipts[-1].progress["row"] for receipts in kept if receipts), default=0)
            if not Inference.can_resume(self.transaction.state["inference"], rows):
                kept = [[] for _ in outputs]
            self.transaction.keep(kept)
        if any(output.kept for output in outputs):
            inference.resume(self.transaction.state["inference"])
            self.source.state = self.transaction.state["source"]
            behind = min(outputs, key=lambda o: o.kept[-1].progress["item"] if o.kept else -1)
            if behind.kept and not self.source.pushes:
                start = Position(*map(behind.kept[-1].progress.get, ("item", "item_row")))
                self.source.saved_skips = _saved_skips(behind.kept)
        direct = len(outputs) == 1 and not (self.sharded or self.options.sidecar)
        if direct and (target := outputs[0].target).store.hides_uploads:
            name = self._shard_names(outputs[0].names, 1)[0]
            self._upload = target.store.create((target.parent / name).path)
        self._sinks = [
            ShardSink(
                self.rules,
                output.staging,
                self._threads,
                upload=self._upload,
                kept=output.kept,
                leave_receipts=self.sharded,
            )
            for output in outputs
        ] or [ShardSink(self.rules, None, self._threads, upload=self._file)]
        self.progress.advance(start.item, start.row, 0)
        return Pipeline(
            self.plan,
            inference,
            self._sinks,
            start=start,
            shard_ends=self._shard_ends(),
            eager=self.sharded,
            replayable=self.source.replayable and self._file is None,
            fixed_columns=self.source.fixed_columns,
            progress=self.progress,
            checkpoint=functools.partial(self._save_state, inference),
        )

    def _save_state(self, inference: Inference) -> None:
        state = {"inference": inference.state(), "source": self.source.state}
        if self.sharded and state != self._saved_state:
            self.transaction.save_state(state)
            self._saved_state = state

    def _shard_ends(self) -> list[tuple[int, int]]:
        """With `shards=`, the number of each shard that is still to do, and its last item + 1."""
        count, length = self.options.shards or 0, self.source.length or 0
        done = min((len(output.kept) for output in self.transaction.outputs), default=0)
        return [(number, range_end(number, count, length)) for number in range(done, count)]

    def _start_over(self) -> None:
        if self._file is not None:
            raise ValueError("an open file cannot be written again; state the types in schema=")
        self._abort_sinks()
        self.transaction.restart()
        self.transaction.state = self._saved_state = None
        self.source.saved_skips = []
        self.progress.close()
        self.progress = Progress(self.options.progress, "Writing again", self.source.length)

    def finish(self, pipeline: Pipeline) -> WriteResult:
        """End the sinks of `pipeline()`, and commit."""
        pipeline.finish()
        for output in self.transaction.outputs:
            if output.kept and output.kept[-1].progress["row"] > pipeline.row:
                why = "its input had more items than it has now"
                raise resume_refused(output.target, "interrupted", why)
        receipts = [
            sink.finish(
                functools.partial(pipeline.progress, index, pipeline.position, pipeline.row)
            )
            for index, sink in enumerate(self._sinks)
        ]
        skipped = self.source.earlier_skips() + [skip for _, skip in pipeline.skips]
        return self.commit(pipeline.inference, receipts, skipped)

    def commit(
        self, inference: Inference, receipts: Sequence[Sequence[Receipt]], skipped: list[Skip]
    ) -> WriteResult:
        """Publish each output's shards."""
        self._threads.close()
        self.progress.close()
        # Before the commit, so that a warning which is turned into an error publishes nothing.
        check_names(self.plan, inference, all_seen=False)
        self.source.finish(skipped)
        inference.give_warnings()
        schema = inference.schema()
        if self._file is not None:
            self._file.publish()
            shard = receipts[0][0].shard
            return WriteResult([], shard.records, shard.size, schema, skipped)
        manifests = []
        for output, staged in zip(self.transaction.outputs, receipts):
            shards = [
                shard._replace(name=name, sidecar=shard.sidecar and naming.sidecar_name(name))
                for shard, name in zip(
                    (r.shard for r in staged), self._shard_names(output.names, len(staged))
                )
            ]
            complete = self.source.described or not inference.serialized
            described = (self.rules.compression, schema_to_json(schema), complete)
            manifests.append(Manifest(output.target.name, shards, *described, self._identity))
        if self.options.sidecar and not self.options.shards:
            _warn_of_order(max(([shard.name for shard in m.shards] for m in manifests), key=len))
        self.transaction.commit(list(zip(manifests, receipts)), self.options.manifest, self._upload)
        self._upload = None
        self.transaction.end(keep_shards=False)
        return self._result(manifests, schema, skipped)

    def _result(
        self, manifests: list[Manifest], schema: Schema, skipped: list[Skip]
    ) -> WriteResult:
        results = [
            WriteResult(
                [(output.folder / shard.name).url for shard in manifest.shards],
                sum(shard.records for shard in manifest.shards),
                sum(shard.size for shard in manifest.shards),
                schema,
                already_done=self.transaction.finished,
            )
            for output, manifest in zip(self.transaction.outputs, manifests)
        ]
        return WriteResult(
            [file for result in results for file in result.files],
            sum(result.num_records for result in results),
            sum(result.num_bytes for result in results),
            schema,
            skipped,
            dict(zip(self.options.split.fractions, results)) if self.options.split else {},
            already_done=self.transaction.finished,
        )

    def _abort_sinks(self) -> None:
        for sink in self._sinks:
            sink.abort()
        if self._upload is not None:
            self._upload.discard()
        self._sinks, self._upload = [], None

    def fail(self, error: BaseException | None) -> None:
        """Publish nothing, and note on the error what was kept. Safe at any moment, and twice."""
        if os.getpid() != self._pid:  # a forked child is unwinding, and the files are its parent's
            return
        try:
            self._abort_sinks()
            self._threads.close()
            self.progress.close()
        finally:
            note = None if self._file else self.transaction.end(keep_shards=self.sharded)
        if note and error is not None:
            error.add_note(note)

    def run(self) -> WriteResult:
        """Pull the whole source through."""
        try:
            return self.begin() or self.finish(self.source.pull(self.pipeline))
        except BaseException as error:
            self.fail(error)
            raise


def _unbroken(receipts: list[Receipt]) -> list[Receipt]:
    """The shards from the first up to one that is missing."""
    kept: list[Receipt] = []
    for receipt in receipts:
        if receipt.number == len(kept):
            kept.append(receipt)
    return kept


def _saved_skips(receipts: list[Receipt]) -> list[list[Any]]:
    """Each skip once: after a resume, a receipt may repeat those of the receipts before it."""
    saved: list[list[Any]] = []
    done = 0
    for receipt in receipts:
        saved += [skip for skip in receipt.progress["skips"] if skip[0] >= done]
        done = receipt.progress["item"]
    return saved


def _counted(output: Output) -> Manifest:
    """What can be said of a finished set that has no manifest."""
    shards = []
    for name in sorted(output.old, key=natural_key):
        stat = (output.folder / name).stat()
        assert stat is not None
        count = sum(len(block.starts) for block in RecordFile(output.folder / name, stat).blocks())
        shards.append(Shard(name, stat.size, count, "", ""))
    return Manifest(output.target.name, shards, None, [], False, None)
