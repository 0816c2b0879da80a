import pytest
from support import column

import tfrio


@pytest.mark.parametrize("rows", [20, 400_000], ids=["same block", "later block"])
def test_one_cell_that_turns_numbers_into_text_is_named(tmp_path, path, rows):
    source = tmp_path / "a.csv"
    source.write_text("id,price\n" + "1,1234567.25\n" * rows + "2,#DIV/0!\n")
    with pytest.warns(UserWarning, match=f"line {rows + 2}, column 'price': '#DIV/0!' is not a"):
        tfrio.convert(source, path)
    assert column(path, "price")[-2:] == ["1234567.25", "#DIV/0!"]
    tfrio.convert(source, path, mode="overwrite", csv=tfrio.CsvOptions(missing=["#DIV/0!"]))
    assert column(path, "price")[-2:] == [1234567.25, None]
