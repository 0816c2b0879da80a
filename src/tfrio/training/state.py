"""A loader's position, as small JSON.

This is version 3. Versions 1 and 2 are those of 0.1 and 0.2, whose passes `frozen.py` finishes. A
state that is saved during such a pass is of version 2 again.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from tfrio.training import frozen
from tfrio.training.appends import begun_epochs, cannot_take_appends
from tfrio.training.content import checksum, latest_marks
from tfrio.training.passes import Cursor, Pass, plan_at
from tfrio.training.recipe import Recipe
from tfrio.training.streams import Plan, number_in

VERSION = 3
_FORMAT = "tfrio-loader"

State = dict[str, Any]


def _identity(recipe: Recipe, plan: Plan, for_worker: bool) -> dict[str, object]:
    """Describe all that a state and the loader that takes it must agree on."""
    source, is_job_wide = recipe.source, recipe.is_job_wide(plan)
    found: dict[str, object] = {
        "files": checksum([file.size for file in source.files]),
        "on_corrupt": "skip" if any(file.skip_damage for file in source.files) else "raise",
        "shuffle": plan.shuffle,
        **recipe.stages(),
    }
    choices: list[object] = []
    for each in source.views:
        choice = each.view.describe() if plan.is_frozen else each.view.identity()
        # Two filter functions may look alike, and a global order is of one number of items.
        count = each.numbered.count if choice and is_job_wide else 0
        choices.append([choice, count] if count else choice or None)
    if recipe.mixes:
        views = [[len(each.files), choice] for each, choice in zip(source.views, choices)]
        found["mixture"] = views if plan.is_frozen else checksum(views)
        found["weights"] = list(source.weights or [1.0] * len(views) * plan.is_frozen)
    elif choices[0]:
        found["view"] = checksum(choices[0])
    if plan.is_frozen:
        found |= frozen.window_identity(source.window, source.schema)
        return found | frozen.consumer_identity(plan, is_job_wide, for_worker)
    if shape := source.window:
        shape = dataclasses.replace(shape, targets=(), constants=())
        found["windows"] = checksum(dataclasses.astuple(shape))
    if plan.shuffle_buffer is not None:
        found["shuffle_buffer"] = plan.shuffle_buffer
    if found.get("weights") or (recipe.keeps_whole and recipe.is_numbered(plan)):
        found["epochs"] = plan.epochs  # on which the order within the first of them depends
    if for_worker or not is_job_wide:
        found |= {"batch_size": plan.batch_size, "world_size": plan.world_size}
        found |= {"workers": [plan.worker, plan.worker_count], "even": plan.evens}
    return found


def dump(current: Pass, steps: int, has_begun: bool) -> State:
    """Describe the position after so many batches of a pass, which may not have begun."""
    recipe, plan, cursor = current.recipe, current.plan, current.cursor_after(steps)
    position = cursor.position or current.stream.start()
    state = {
        "format": _FORMAT,
        "version": 2 if plan.is_frozen else VERSION,
        "loader": _identity(recipe, plan, for_worker=plan.worker_count > 1),
        "content": dict(recipe.content.digests),
        "seed": plan.seed,
        "rank": plan.rank,
        "first_epoch": cursor.first_epoch,
        "epoch": position["epoch"],
        "steps": cursor.steps,
        "position": position,
        "skip": cursor.skip,
        "sources": [view.saved() for view in recipe.source.views],
    }
    if plan.evens and not current.is_job_wide and cursor.steps:
        length = current.stream.length(may_read=True)
        if length and cursor.steps >= length.steps - 1:
            state["epochs"] = plan.epochs  # a smaller last batch leaves a longer pass out of step
    if has_begun and plan.worker_count > 1 and not cursor.steps:
        state["has_begun"] = True  # other workers may have given batches, so the files must stay
    marks = recipe.content.latest_appends
    return state | {"appends": list(marks)} if marks else state


def _saved_options(state: object) -> Mapping[str, object]:
    """Return the identity in a state. Raises for anything that is no state, or is too new."""
    if not isinstance(state, Mapping) or state.get("format") != _FORMAT:
        raise ValueError("this is not the state_dict() of a tfrio loader")
    if state.get("version") not in range(1, VERSION + 1):
        raise ValueError(f"the state's version, {state.get('version')!r}, needs a newer tfrio")
    options = state.get("loader")
    content, appends = state.get("content", {}), state.get("appends", [])
    if not (
        isinstance(options, Mapping) and isinstance(content, Mapping) and type(appends) is list
    ):
        raise ValueError("the loader's state is damaged: it does not say which loader it is from")
    return options


def _check_identity(state: Mapping[str, Any], recipe: Recipe, plan: Plan) -> None:
    options = state["loader"]
    identity = _identity(recipe, plan, for_worker="workers" in options)
    changed = [name for name in {**identity, **options} if options.get(name) != identity.get(name)]
    changed += ["epochs"] * (state.get("epochs", plan.epochs) != plan.epochs)
    digests = state.get("content", {}).items() if "files" not in changed else ()
    # Only those that both sides have count, since one side may lack the manifests.
    if any(recipe.content.digests.get(name, digest) != digest for name, digest in digests):
        changed.insert(0, "files")
    if not changed:
        return
    hint = ""
    if "files" in changed:
        hint = (
            "; records were replaced, deleted or compacted since it was saved, or this is other "
            "data. Its position means nothing here, so start a new pass, with set_epoch()"
        )
    elif {"rank", "world_size", "batch_size", "workers", "even"}.issuperset(changed):
        hint = (
            "; only a rank's state of shuffle='global', with no bucket_by, loads into another "
            "world size, batch size or number of workers"
        )
    raise ValueError(f"the state is from a loader with other {', '.join(changed)}{hint}")


def load(
    state: Mapping[str, Any], recipe: Recipe, plan: Plan, states_even: bool
) -> tuple[Cursor, int]:
    """Return the cursor and the seed for going on from a state of a loader like this one.

    Args:
        states_even: Whether the user passed `even=True`, which 0.1 and 0.2 did not assume.
    """
    options, cursor = _saved_options(state), Cursor(0)
    if state["version"] < VERSION:
        cursor = Cursor(0, frozen_even=bool(options.get("even", states_even)))
    marks = state.get("appends", ())
    before = recipe.with_views([view.before_appends(marks) for view in recipe.source.views])
    _check_identity(state, before, plan_at(plan, cursor))
    try:
        cursor, seed, rank = _parse(state, cursor, before, plan)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"the loader's state is damaged: {error!r}") from None
    assert cursor.position is not None
    done = cursor.position["epoch"] - cursor.first_epoch
    if plan.epochs is not None and done >= plan.epochs:
        raise ValueError(
            f"the state is from a loader with other epochs: it is in epoch {done + 1} of its "
            f"pass, and a pass of this loader has only epochs={plan.epochs}"
        )
    is_foreign = rank != plan.rank and not recipe.is_job_wide(plan)
    if is_foreign and plan.shuffle != "global":  # where ranks may each have a seed of their own
        if plan.draws_seed and cursor.steps and (plan.shuffle or recipe.mixes):
            raise ValueError(
                f"the state is rank {rank}'s, and with seed=None it does not tell this rank's "
                "order; pass a seed, or have each rank load its own state"
            )
        seed = plan.seed
    elif recipe.uses_seed(plan) and not plan.draws_seed and seed != plan.seed:
        raise ValueError(f"the state is from a loader with the seed {seed}, not {plan.seed}")
    if not (cursor.steps or state.get("has_begun")) and cursor.frozen_even is None:
        return Cursor(cursor.first_epoch), seed
    is_appended = len(before.source.files) < len(recipe.source.files)
    if is_appended and plan.epochs is None and cursor.frozen_even is None:
        saved = Pass(before, dataclasses.replace(plan, seed=seed), cursor)
        cursor = cursor._replace(recipe=_with_appends(state, recipe, saved))
    # Another rank has taken as many steps, so this one finds its place from the start of the pass.
    return cursor._replace(position=None, skip=cursor.steps) if is_foreign else cursor, seed


def _parse(
    state: Mapping[str, Any], cursor: Cursor, recipe: Recipe, plan: Plan
) -> tuple[Cursor, int, int]:
    """Read the cursor, the seed and the rank, and check them."""
    saved: State = {"skip": 0, "rank": plan.rank, **state}
    keys = "first_epoch", "steps", "skip", "seed", "rank"
    first_epoch, steps, skip, seed, rank = (number_in(saved, key) for key in keys)
    position = json.loads(json.dumps(frozen.position_in(saved)))
    if number_in(position, "epoch") < first_epoch:
        raise ValueError("it is before the start of its pass")
    if cursor.frozen_even is None:
        pairs = zip(recipe.source.views, saved["sources"], strict=True)
        recipe = recipe.with_views([view.restored(own) for view, own in pairs])
    cursor = Cursor(first_epoch, position, steps, skip, recipe, cursor.frozen_even)
    recipe.stream(plan_at(plan, cursor)).check(position)
    return cursor, seed, rank


def _with_appends(state: Mapping[str, Any], recipe: Recipe, saved: Pass) -> Recipe:
    """Let an endless pass take in the appended files, from the first epoch it has not begun."""
    views, old = recipe.source.views, saved.recipe.source.views
    appended = [n for n, view in enumerate(views) if len(old[n].files) < len(view.files)]
    most_steps = state.get("most_steps")  # of any worker, if their states were saved together
    epochs = begun_epochs(saved, most_steps - saved.cursor.steps if most_steps else 0, appended)
    # The first worker may have given one batch more than this one.
    may_be_behind = saved.plan.worker and "workers" in state["loader"] and most_steps is None
    if may_be_behind and begun_epochs(saved, 1, appended) != epochs:
        raise cannot_take_appends("it was saved within a step of the end of an epoch")
    sources = [dict(own) for own in state["sources"]]
    for n, epoch in zip(appended, epochs):
        sources[n]["earlier"] = [*sources[n]["earlier"], [epoch, latest_marks(old[n].files)]]
    return recipe.with_views([view.restored(own) for view, own in zip(views, sources)])
