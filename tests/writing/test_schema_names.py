"""A name in `schema=` must be in the data, unless the feature may be absent."""

import pytest
from support import snapshot

import tfrio
from tfrio import Feature, SchemaError

INPUTS = {"columns": {"label": [1, 2]}, "records": [{"label": 1}, {"label": 2}]}


@pytest.mark.parametrize("form", INPUTS)
@pytest.mark.parametrize("stated", ["int64", "raw", Feature(shape=())])
def test_a_mistyped_name_is_refused(path, form, stated):
    with pytest.raises(SchemaError, match="'lable'.*it has 'label'.*nullable=True"):
        tfrio.write(INPUTS[form], path, schema={"lable": stated})
    assert snapshot(path.parent) == {}
    with pytest.raises(SchemaError, match="'lable'"):
        tfrio.encode(INPUTS[form], schema={"lable": stated})


@pytest.mark.parametrize("form", INPUTS)
@pytest.mark.parametrize(
    ("stated", "value"),
    [
        (Feature("int64", nullable=True), None),
        (Feature(nullable=True), None),
        (Feature("int64", default=-1), -1),
        (Feature(default=-1), -1),
    ],
)
def test_a_nullable_feature_or_one_with_a_default_may_be_absent(path, form, stated, value):
    tfrio.write(INPUTS[form], path, schema={"extra": stated})
    assert tfrio.read(path)[0] == {"label": 1, "extra": value}


@pytest.mark.parametrize("form", INPUTS)
def test_columns_may_leave_out_a_stated_feature_but_hide_no_mistake(form):
    data = {"columns": {"a": [1], "b": [2]}, "records": [{"a": 1, "b": 2}]}[form]
    assert len(tfrio.encode(data, columns=["a"], schema={"b": "raw"})) == 1
    with pytest.raises(SchemaError, match="'aa'"):
        tfrio.encode(data, columns=["a"], schema={"aa": "raw"})


def test_a_dataset_may_be_cut_down_under_its_own_schema(path):
    schema = tfrio.write({"a": [1], "b": [2]}, path).schema
    result = tfrio.write(tfrio.read(path), path.with_name("a.tfrecord"), columns="a", schema=schema)
    assert list(result.schema) == ["a"]
    result = tfrio.convert(path, path.with_name("b.tfrecord"), columns="b", schema=schema)
    assert list(result.schema) == ["b"]


def test_a_default_of_another_kind_is_refused_at_the_first_value(path):
    with pytest.raises(SchemaError, match="'a'.*default 'none' does not fit"):
        tfrio.Writer(path, schema={"a": Feature(default="none")}).write_batch({"a": [1]})


def test_a_default_may_fit_only_once_the_type_has_widened(path):
    batches = [tfrio.Batch({"a": [1, None]}), tfrio.Batch({"a": [1.5]})]
    tfrio.write(batches, path, schema={"a": Feature(default=0.5)})
    assert tfrio.read(path).to_numpy()["a"].tolist() == [1, 0.5, 1.5]
