from hypothesis import example, given
from hypothesis import strategies as st

from monai_convformer.reports.tables import Table, read_csv, write_csv


@given(st.lists(st.text("'=+-@\t\r\n\",a é"), min_size=1))
@example(["=a", "'=a", "'a"])
def test_names_come_back_from_a_csv(tmp_path, names):
    rows = [{"name": name, "other": "1"} for name in names]
    write_csv(tmp_path / "a.csv", ["name", "other"], rows)
    assert read_csv(tmp_path / "a.csv") == rows


def test_names_stay_text_in_markdown_and_latex():
    table = Table("50%", ["a_b", "p"], [["[x]|<b>\n\\input{y} & $", "< 0.001"]])
    assert table.markdown().splitlines()[2::2] == [r"| a\_b | p |", r"| \[x\]\|\<b> \\input{y} \& \$ | < 0.001 |"]
    row = r"{[}x{]}\textbar{}\textless{}b\textgreater{} \textbackslash{}input\{y\} \& \$ & \textless{} 0.001 \\"
    assert {r"\caption{50\%}", r"a\_b & p \\", row} < {*table.latex().splitlines()}
