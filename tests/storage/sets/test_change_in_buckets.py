"""Replacing, deleting and compacting where appends take no lock."""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import column

import tfrio
from tfrio.storage.sets import intent
from tfrio.storage.sets.commit import attempts, locks, transaction
from tfrio.storage.sets.commit.output import Output

pytestmark = pytest.mark.framework

on_s3 = pytest.mark.parametrize("place", ["s3"], indirect=True)
in_memory = pytest.mark.parametrize("place", ["memory"], indirect=True)
SPLIT = tfrio.Split({"a": 0.5, "b": 0.5}, by="id")


class Lake:
    def __init__(self, place, split=None):
        self.place, self.split = place, split
        self.url = f"{place.url}/{'{split}/' * bool(split)}d.tfrecord"

    def write(self, mode, day, start=0, **options):
        ids = [100 * day + start + n for n in range(6)]
        data = {"id": ids, "day": [day] * 6}
        options |= {"partition_by": "day", "split": self.split}
        return tfrio.write(data, self.url, mode=mode, storage_options=self.place.options, **options)

    def delete(self, **options):
        return tfrio.delete(self.url, storage_options=self.place.options, **options)

    def compact(self):
        return tfrio.compact(self.url, storage_options=self.place.options)

    def ids(self):
        """The ids, once the objects in the bucket are exactly the sets'."""
        urls = [self.url.format(split=name) for name in ("ab" if self.split else "-")]
        options = {"storage_options": self.place.options}
        names = self.place.files()
        listed = sum(len(tfrio.read(url, **options).files) for url in urls)
        assert len([name for name in names if "_tfrio" not in name]) == listed
        assert all(name.endswith(".json") for name in names if "_tfrio" in name)
        return sorted(n for url in urls for n in column(url, **options))


def ids(*starts):
    return sorted(start + n for start in starts for n in range(6))


def once(place, method, suffix, action):
    """Do something while the first such request is on its way. Returns a list that says so."""
    done = []

    def fault(asked, path):
        if asked == method and path.endswith(suffix) and not done:
            done.append(path)
            return action()
        return None

    place.proxy.fault = fault
    return done


@pytest.mark.parametrize("place", ["memory", "s3", "gs"], indirect=True)
def test_each_change(place):
    lake = Lake(place)
    lake.write("error", 1, max_shard_records=2)
    lake.write("replace", 2, append_id="two")
    lake.write("replace", 3)
    assert len(lake.compact().removed) == 2
    assert lake.write("replace", 3, 50).num_deleted == 6
    dataset = tfrio.read(lake.url, storage_options=place.options)
    assert lake.delete(append_id="two").num_deleted == 6
    with pytest.raises(FileNotFoundError, match="deleted"):
        dataset.to_numpy()
    assert lake.delete(where="id == 100").num_deleted == 1
    assert lake.ids() == ids(100, 350)[1:]


@on_s3
@pytest.mark.parametrize("split", [None, SPLIT], ids=["one", "splits"])
def test_changes_and_appends_at_once_all_land(place, split, monkeypatch):
    monkeypatch.setattr(transaction, "BEGIN_SECONDS", 300)  # so that a slow machine fails none
    monkeypatch.setattr(attempts, "TRIES", 500)
    lake = Lake(place, split)
    for day, start in (1, 0), (2, 0), (3, 0), (3, 50):
        lake.write("append", day, start, append_id=str(day + start))
    calls = [
        lambda: lake.write("replace", 1, 50),
        lambda: lake.delete(append_id="2"),
        lake.compact,
        lambda: [lake.write("append", day, append_id=str(day)) for day in (4, 5)],
    ]

    def repeated(call):
        # A call that loses a race may be refused. Each of these is safe to repeat.
        for _ in range(3):
            with contextlib.suppress(tfrio.TfrioError):
                return call()
        return call()

    with ThreadPoolExecutor(len(calls)) as pool:
        list(pool.map(repeated, calls))
    assert lake.ids() == ids(150, 300, 350, 400, 500)


@on_s3
def test_an_append_that_lands_just_before_the_intent_is_kept(place):
    lake = Lake(place)
    lake.write("append", 1)
    landed = once(place, "PUT", ".intent", lambda: lake.write("append", 2) and None)
    lake.delete(where="id > 100")
    assert landed
    assert lake.ids() == [100, *ids(200)]


@on_s3
def test_an_append_that_has_not_seen_the_intent_lands_after_the_change(place):
    lake = Lake(place)
    lake.write("append", 1)
    overtaken = once(place, "PUT", ".json", lambda: lake.delete(where="id > 100") and None)
    lake.write("append", 2)
    assert overtaken
    assert lake.ids() == [100, *ids(200)]


@on_s3
def test_an_append_that_slips_past_the_intent_of_a_killed_change_is_kept(place, monkeypatch):
    lake = Lake(place)
    lake.write("append", 1)

    def killed_delete():
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(attempts, "rebased", lambda *_: 1 / 0)
            lake.delete(where="id > 100")

    slipped = once(place, "PUT", ".json", killed_delete)
    lake.write("append", 2)
    assert slipped
    lake.compact()
    assert lake.ids() == [100, *ids(200)]


@on_s3
def test_no_append_lands_once_a_change_has_begun_to_move_files(place, monkeypatch):
    lake = Lake(place)
    lake.write("append", 1)

    def killed_delete():
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(intent, "remove_block_tables", lambda *_: 1 / 0)
            lake.delete(where="id > 100")

    monkeypatch.setattr(attempts, "TRIES", 2)
    once(place, "PUT", ".json", killed_delete)
    with pytest.raises(tfrio.TfrioError, match="keep changing"):
        lake.write("append", 2)
    assert lake.delete(where="id > 100").num_deleted == 0
    assert lake.ids() == [100]


@on_s3
def test_an_append_is_kept_even_if_a_slow_writer_has_removed_the_intent(place, monkeypatch):
    lake, move_all = Lake(place), intent.move_all
    for day in 1, 2, 3:
        lake.write("append", day)

    def overtaken(planned, moves, target, staging):
        move_all(planned, moves, target, staging)
        Output(target, False).remove_intent()
        lake.write("append", 4)

    monkeypatch.setattr(intent, "move_all", overtaken)
    lake.delete(where="id > 200 and day == 2")
    assert lake.ids() == sorted([200, *ids(100, 300, 400)])


@in_memory
def test_a_slow_append_to_several_splits_removes_only_its_own_intents(place, monkeypatch):
    lake, remove_intent, outcomes = Lake(place, SPLIT), Output.remove_intent, []
    lake.write("append", 1)

    def slow(output):
        """Let a delete begin, and stop half way, while the removal is on its way."""
        if not outcomes:
            outcomes.append(None)
            with monkeypatch.context() as patch, pytest.raises(tfrio.TfrioError) as caught:
                patch.setattr(transaction, "COMMIT_SECONDS", 0)
                patch.setattr(intent, "remove_block_tables", lambda *_: 1 / 0)
                lake.delete(where="id > 101 and id < 200")
            outcomes[0] = caught.value
        remove_intent(output)

    monkeypatch.setattr(Output, "remove_intent", slow)
    lake.write("append", 2)
    assert "already being written" in str(outcomes[0])
    assert lake.delete(where="id > 101 and id < 200").num_deleted == 4
    assert lake.ids() == [100, 101, *ids(200)]


@on_s3
def test_the_next_change_removes_the_copies_that_a_killed_one_left(place, monkeypatch):
    lake = Lake(place)
    lake.write("error", 1, max_shard_records=2)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Output, "put_intent", lambda *_: 1 / 0)
        lake.compact()
    assert any(name.endswith(".part") for name in place.files())
    lake.delete(where="id == 100")
    assert lake.ids() == ids(100)[1:]


@in_memory
@pytest.mark.parametrize("split", [None, SPLIT], ids=["one", "splits"])
@pytest.mark.parametrize("step", [(Output, "prepare"), (intent, "move_in"), (Output, "put_intent")])
@pytest.mark.parametrize("where", ["id == 100 or day == 2", "day == 2"])
def test_a_delete_removes_what_a_killed_append_left(place, monkeypatch, split, step, where):
    lake, left = Lake(place, split), {}
    lake.write("append", 1)

    def kill(*_):
        left.update(place.files())
        raise ZeroDivisionError

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(*step, kill)
        patch.setattr(attempts, "land", kill)
        lake.write("append", 2)
    for name, content in left.items():  # as from another machine, long ago
        place.put(re.sub("/v1_.*", "/v1_theirs_0_host_boot_namespace_1_1", name), content)
    assert any(name.endswith(".part") for name in place.files())
    lake.delete(where=where)
    assert lake.ids() == ids(100)["id ==" in where :]


@in_memory
@pytest.mark.parametrize("split", [None, SPLIT], ids=["one", "splits"])
@pytest.mark.parametrize("step", [(Output, "prepare"), (attempts, "land")])
@pytest.mark.parametrize("has_stalled", [False, True])
def test_an_append_outlives_a_delete_or_else_fails(place, monkeypatch, split, step, has_stalled):
    if split and step[1] == "land":
        step = (transaction.Transaction, "_recover")  # after which it holds the sets' locks
    lake, real = Lake(place, split), getattr(*step)
    lake.write("append", 1)

    def overtaken(*arguments):
        monkeypatch.setattr(*step, real)
        with monkeypatch.context() as patch:
            patch.setattr(locks, "EXPIRY_SECONDS", 0 if has_stalled else 3600)
            lake.delete(where="id == 100")
        return real(*arguments)

    monkeypatch.setattr(*step, overtaken)
    refusal = pytest.raises((tfrio.TfrioError, FileNotFoundError))
    with refusal if has_stalled else contextlib.nullcontext():
        lake.write("append", 2)
    assert lake.ids() == (ids(100) if has_stalled else ids(100, 200))[1:]


@on_s3
def test_a_delete_removes_the_shards_of_an_unfinished_overwrite_which_then_fails(place):
    lake = Lake(place)
    lake.write("error", 1)
    options = {"mode": "overwrite", "max_shard_records": 1, "storage_options": place.options}
    writer = tfrio.Writer(lake.url, **options)
    writer.write_batch({"id": ids(100)})
    lake.delete(where="id == 100")
    with pytest.raises(tfrio.TfrioError, match="changed nothing"):
        writer.close()
    assert lake.ids() == ids(100)[1:]


@on_s3
@pytest.mark.parametrize("suffix", [".intent", ".json"])
def test_a_lost_reply_loses_nothing(place, suffix):
    lake = Lake(place)
    for day in 1, 2:
        lake.write("replace", day)
    lost = once(place, "PUT", suffix, lambda: "lose")
    assert lake.write("replace", 1, 50).num_deleted == 6
    assert lost
    assert lake.ids() == ids(150, 200)
