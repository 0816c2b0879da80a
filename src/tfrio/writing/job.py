"""Run one writing call: take the outputs, pull the source through a pipeline, and commit."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from tfrio.formats.source import Source
from tfrio.parallel import Threads
from tfrio.progress import Progress
from tfrio.schema.feature import Schema, schema_from_json, schema_to_json
from tfrio.storage.sets.commit.merging import check_layout, check_unchanged
from tfrio.storage.sets.commit.overwrite import OverwriteTransaction
from tfrio.storage.sets.commit.transaction import Staged, Transaction, resume_refused
from tfrio.storage.sets.manifest import Manifest
from tfrio.storage.sets.staging import Receipt
from tfrio.storage.stores.base import Upload
from tfrio.writing import resume
from tfrio.writing.destination import (
    Destination,
    OutputPath,
    schema_of,
    warn_of_glob,
    with_stored_layout,
)
from tfrio.writing.encoding import appending, carried, contract
from tfrio.writing.inference.types import Inference
from tfrio.writing.options import Options, check_together
from tfrio.writing.pipeline import Pipeline, pull
from tfrio.writing.plan import Plan
from tfrio.writing.result import Skip, WriteResult, combined
from tfrio.writing.sinks.base import Sink, range_end
from tfrio.writing.sinks.shards import ShardRules, open_sink
from tfrio.writing.sources.checksums import InputChanged

if TYPE_CHECKING:
    from tfrio.storage.sets.commit.change import Edit


class Job:
    """One write. Call `run`; or `begin`, then `finish` or `commit`, and on any error `fail`.

    Args:
        in_parts: Parts of the input are written elsewhere, each into shards of its own.
        is_pushed: A `Writer` pushes the input, from its first item even when it resumes.
    """

    def __init__(
        self,
        path: OutputPath,
        options: Options,
        source: Source,
        in_parts: bool = False,
        is_pushed: bool = False,
    ) -> None:
        options = with_stored_layout(path, options)
        check_together(options)
        if options.shards and source.length is None and not (options.shuffle or in_parts):
            raise ValueError(
                "shards= needs an input of known length, and this one has none; "
                "use max_shard_bytes or max_shard_records"
            )
        self.options, self.source, self.plan = options, source, Plan.of(options)
        self._is_pushed = is_pushed
        appends = options.joins_set
        if options.strict and not appends:
            contract.check_plan(self.plan)
        self._destination = destination = Destination(path, options, in_parts)
        self._file, outputs = destination.file, destination.outputs
        self._tfds = None
        if options.tfds is not None:
            from tfrio.writing.tfds import TfdsFolder

            self._tfds = TfdsFolder(path, options, destination)
        self.rules = ShardRules(
            destination.compression,
            options.compression_level,
            options.max_shard_bytes,
            options.max_shard_records,
            options.sidecar,
            has_checksum=bool(options.append_id),
            partitioned=bool(options.partition_by),
            seed=options.seed if options.shuffle else None,
            shards=options.shards,
            outputs=len(destination.targets) or 1,
        )
        # Whether finished shards are kept after a failure.
        reorders = options.shuffle or options.partition_by
        self.resumable = destination.sharded and not (reorders or appends or options.originals)
        self._identity = resume.identity_of(options, destination.compression, source)
        self._functions = None if appends else resume.functions_of(options, source)
        self.transaction: Transaction
        if options.mode == "replace":
            from tfrio.storage.sets.commit.change import ChangeTransaction

            self.transaction = ChangeTransaction(outputs, options.append_id, self._edit)
        elif appends:
            from tfrio.storage.sets.commit.append import AppendTransaction

            self.transaction = AppendTransaction(outputs, options.append_id)
        else:
            self.transaction = OverwriteTransaction(outputs, options.mode, self._identity)
        self.progress = Progress(options.progress, "Writing", source.length)
        self._threads = Threads(options.workers)
        self._upload: Upload | None = None  # of a single remote file, which needs no staging
        self._sinks: list[Sink] = []
        self._saved_state: object = None
        self._saved_skips: Sequence[tuple[int, str]] = ()
        self._edits: Sequence[Edit] = ()  # what a replace has done to each output
        self._pid = os.getpid()

    def run(self) -> WriteResult:
        """Write the whole source."""
        try:
            return self.begin() or self.finish(pull(self.new_pass, self.options.workers))
        except InputChanged as change:
            refusal = self.refusal(change)
            self.fail(refusal)
            raise refusal from None
        except BaseException as error:
            self.fail(error)
            raise

    def refusal(self, change: InputChanged) -> Exception:
        """Drop the shards that other input has added to a resumed write, and return the error."""
        for sink in self._sinks:
            sink.abort(rewind=True)
        which = "finished" if self.transaction.finished else "interrupted"
        return resume_refused(self.transaction.outputs[0].target, which, str(change))

    def begin(self) -> WriteResult | None:
        """Begin the transaction. Return the result at once if the job is already finished."""
        outputs = self.transaction.outputs
        if outputs:
            names = [self._destination.certain_names(index) for index in range(len(outputs))]
            self.transaction.begin(self.options.manifest, names)
        if self.transaction.finished and self.transaction.tags:
            return self._appended([])
        if self.transaction.finished:
            if resume.has_other_functions(outputs[0], self._functions):
                raise self.refusal(InputChanged("its function has been edited since"))
            # If the set can tell whether this is its input, a pass with no sinks finds that out.
            can_tell = outputs[0].manifest is None or resume.recorded_end(outputs[0])
            return None if can_tell else self.already_done()
        if self.transaction.tags:
            self._conform()
        else:
            self._destination.refuse_taken_sidecars()
            self._destination.refuse_stale_splits()
        if not self.source.replayable:
            self._destination.refuse_losing_sidecars(is_stream=True)
        return None

    def already_done(self) -> WriteResult:
        """Return the result of a job that an earlier call finished."""
        self.progress.close()
        manifests = [resume.finished_set(output) for output in self.transaction.outputs]
        if self._tfds:  # the earlier run may have been killed before it got this far
            self._tfds.prepare(manifests)
            self._tfds.publish()
        return self._result(manifests, schema_from_json(manifests[0].schema), [])

    def _conform(self) -> None:
        """Make an append take the features and compression of the sets that are there."""
        outputs, sidecar = self.transaction.outputs, bool(self.options.sidecar)
        sets = [(output.folder, output.manifest) for output in outputs if output.manifest]
        if sets and self.options.compression == "infer":
            self.rules = self.rules._replace(compression=sets[0][1].compression)
        for output, added in zip(outputs, carried.provenances(self.options)):
            if old := output.manifest:
                check_layout(old, self.rules.compression, self.plan.partition_by, sidecar)
                old.provenance.check_append(added, self.options.schema)
        self.plan = appending.plan_for(self.plan, sets)
        if self.plan.strict:
            contract.check_plan(self.plan)
        if self.options.where is not None and sets:
            from tfrio.writing.where import Where

            Where(self.options.where, *sets[0])  # raises now, and not when all is written

    def _edit(self, sets: Staged) -> Sequence[Edit]:
        from tfrio.writing import editing

        self._edits = editing.replace(self.transaction.outputs, sets, self.options)
        return self._edits

    def new_pass(self, seeds: Mapping[str, str] | None = None) -> Pipeline:
        """Make a pipeline that starts after any kept shards, and drop any earlier pass's work."""
        if self._sinks:
            if self._file is not None:
                raise ValueError("an open file cannot be written again; state the types in schema=")
            self._abort_sinks()
            self.transaction.restart()
            self.transaction.state = self._saved_state = None
            self.progress.close()
            self.progress = Progress(self.options.progress, "Writing again", self.source.length)
        inference, outputs = Inference(self.plan, seeds), self.transaction.outputs
        checksum = (
            resume.new_checksum(self.options, self.source, self.transaction) if outputs else None
        )
        start, self._saved_skips = resume.take_over(
            self.transaction, inference, self.source, checksum, self._is_pushed
        )
        if not self.transaction.finished:
            self._open_sinks()
        self.progress.advance(start.item, start.row, 0)
        count = 0 if self.options.shuffle else self.options.shards or 0
        return Pipeline(
            inference,
            self._sinks,
            self.source,
            start=start,
            skipped={item for item, _ in self._saved_skips},
            stops=[range_end(number, count, self.source.length or 0) for number in range(count)],
            done=min((len(output.kept) for output in outputs), default=0),
            eager=self.resumable and not self.transaction.finished,
            can_rewrite=self._file is None,
            progress=self.progress,
            checkpoint=functools.partial(self._save_state, inference) if self.resumable else None,
            checksum=checksum,
        )

    def _open_sinks(self) -> None:
        outputs, rules = self.transaction.outputs, self.rules
        is_one_file = len(outputs) == 1 and not (self._destination.sharded or rules.sidecar)
        is_named = not (rules.partitioned or self.transaction.tags)
        if is_one_file and is_named and outputs[0].target.store.hides_uploads:
            place = outputs[0].folder / self._destination.shard_names(0, 1)[0]
            self._upload = place.store.create(place.path)
        new = functools.partial(open_sink, rules, upload=self._file or self._upload)
        self._sinks = [new(o.staging, self._threads, kept=o.kept) for o in outputs]
        if self._file:
            self._sinks = [new(None, self._threads)]

    def _save_state(self, inference: Inference) -> None:
        state = {"inference": inference.state(), "source": self.source.state()}
        if state != self._saved_state:
            self.transaction.save_state(state)
            self._saved_state = state

    def finish(self, pipeline: Pipeline) -> WriteResult:
        """End the pass, and commit."""
        pipeline.flush()
        for output in self.transaction.outputs:
            if output.kept and output.kept[-1].progress["row"] > pipeline.row:
                raise InputChanged(InputChanged.SHORTER)
        end = pipeline.checksum and pipeline.checksum.end(*pipeline.position)
        if self.transaction.finished:
            return self.already_done()
        receipts = pipeline.finish()
        skipped = [Skip(*pair) for pair in self.source.earlier_skips(self._saved_skips)]
        skipped += [skip for _, skip in pipeline.skips]
        return self.commit(pipeline.inference, receipts, skipped, end)

    def commit(
        self,
        inference: Inference,
        receipts: Sequence[Sequence[Receipt]],
        skipped: list[Skip],
        checksum: object = None,
    ) -> WriteResult:
        """Publish each output's staged shards. The manifests keep `checksum` for a later resume."""
        self._threads.close()
        self.progress.close()
        # Before the commit, so that a warning which is turned into an error publishes nothing.
        inference.check_names()
        self.source.finish(skipped)
        rows = sum(receipt.shard.records for staged in receipts for receipt in staged)
        if not (rows or inference.inputs or inference.seen or self.source.copied_schema()):
            self.resumable = False  # there is nothing to keep
            self._destination.refuse_erasing()
        schema = carried.with_meanings(self.plan, inference.schema())
        appending.check_unlisted(self.plan, schema)
        if self._file is not None:
            self._file.publish()
            shard = receipts[0][0].shard
            return WriteResult([], shard.records, shard.size, schema, skipped)
        if not (self.source.identified and self.source.replayable):  # as files are
            self._destination.refuse_losing_sidecars(not self.source.replayable, schema, rows)
        if not self.transaction.tags:
            self._destination.refuse_shared_records(receipts)
        elif self.options.sidecar:
            self._destination.refuse_clashing_sidecars(receipts)
        if not self.options.shards:
            self._destination.warn_of_order(max(map(len, receipts)))
        complete = self.source.described or not inference.serialized
        ends = {resume.CHECKSUM: checksum, resume.FUNCTIONS: self._functions}
        job = self._identity | {key: value for key, value in ends.items() if value}
        described = (self.rules.compression, schema_to_json(schema), complete, job)
        tags, outputs, sets = self.transaction.tags, self.transaction.outputs, []
        for index, provenance in enumerate(carried.provenances(self.options)):
            tag = tags[index] if tags else None
            shards, staged = self._destination.named(index, receipts[index], schema, tag)
            added = Manifest(outputs[index].target.name, shards, *described, self.plan.partition_by)
            sets.append((added._replace(provenance=provenance), staged))
        manifests = [added for added, _ in sets]
        if tags and self.plan.strict and self.plan.stored:
            check_unchanged(self.plan.stored, schema)
        for output, tag in zip(outputs, tags if self.options.mode == "append" and rows else ()):
            old = output.manifest
            if old and not old.append_like(tag) and warn_of_glob(output, old):
                break
        if self._tfds:
            self._tfds.prepare(manifests)
        self.transaction.commit(sets, self.options.manifest, self._upload)
        self._upload = None
        if self._tfds:
            self._tfds.publish()
        self.transaction.end(keep_shards=False)
        return self._appended(skipped) if tags else self._result(manifests, schema, skipped)

    def _appended(self, skipped: list[Skip]) -> WriteResult:
        """Return the result of this append, or of the earlier one with its id."""
        wholes = [output.manifest for output in self.transaction.outputs if output.manifest]
        parts = [whole.part_of(tag) for whole, tag in zip(wholes, self.transaction.tags)]
        parts = [edit.manifest._replace(shards=edit.added) for edit in self._edits] or parts
        return self._result(parts, schema_of(wholes), skipped)

    def _result(
        self, manifests: Sequence[Manifest], schema: Schema, skipped: list[Skip]
    ) -> WriteResult:
        results, done = [], self.transaction.finished
        deleted = [edit.deleted for edit in self._edits] or [0] * len(manifests)
        for output, manifest, count in zip(self.transaction.outputs, manifests, deleted):
            files = [(output.folder / shard.name).url for shard in manifest.shards]
            sizes = manifest.records, sum(shard.size for shard in manifest.shards)
            results.append(WriteResult(files, *sizes, schema, already_done=done, num_deleted=count))
        whole = combined(results, self.options.split.fractions if self.options.split else ())
        return dataclasses.replace(whole, skipped=skipped)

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
            self.source.put_back()
        finally:
            note = None if self._file else self.transaction.end(keep_shards=self.resumable)
        if note and error is not None:
            error.add_note(note)
