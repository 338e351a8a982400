import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

import jaxrobust as jrb

NAMES = "width, cm", "größe", "=1+1"
X = np.float32([[1.5, -2.25, 1200], [0.125, 30, 4e-3], [7, 0.5, 1234567.5]])
ROWS = [["1.5", "-2.25", "1200", "1"], ["0.125", "30", "4e-3", "0"], ["7", "0.5", "1234567.5", "1"]]


def saved(delimiter=",", decimal=".", end="\n", above=(), wrap="{}"):
    rows = [[wrap.format(cell.replace(".", decimal)) for cell in row] for row in ROWS]
    header = [f'"{name}"' for name in (*NAMES, "label")]
    return end.join([*above, *map(delimiter.join, [header, *rows])]) + end


def load(tmp_path, content, name="table.csv", **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return jrb.load_dataset(tmp_path / name, **options)


AS_SAVED = {
    "clean": saved(),
    "german": saved(";", ",", "\r\n"),
    "semicolons and points": saved(";"),
    "tabs and commas": saved("\t", ","),
    "bars": saved("|"),
    "spaces": saved(" "),
    "quoted commas": saved(",", ",", wrap='"{}"'),
    "padded": saved(wrap=" {} "),
    "old mac": saved(end="\r"),
    "mixed ends": saved().replace("\n", "\r", 1).replace("\n", "\r\n", 1).rstrip(),
    "byte-order mark": "\ufeff" + saved(";", ","),
    "title": saved(above=["Measurements", ""]),
    "padded title": saved(";", ",", above=["Measurements, 2024;;;", ";;;", "By;Ann;;"]),
    "wordy title": saved(above=["Widths, heights, sizes, labels, and more, 2024"]),
    "year as title": saved(above=["2024"]),
    "long preamble": saved(above=[f"setting {n},{n}" for n in range(30)]),
    "hint for Excel": saved(";", ",", above=["sep=;"]),
    "empty rows": saved(end="\n\n,,,\n  \n"),
    "trailing delimiters": saved(end=",,\n"),
    "starts in column B": "," + saved().rstrip().replace("\n", "\n,"),
    "index of pandas": "".join(
        f"{n or ''},{line}\n" for n, line in enumerate(saved().splitlines())
    ),
    "thousands": saved(";", ",").replace("1234567", "1.234.567").replace("1200", "1.200"),
    "typeset": saved(";", ",").replace("1234567", "1\u202f234\u202f567").replace("-2", "\u22122"),
    "labels as floats": saved().replace(",1\n", ",1.0\n"),
}


@pytest.mark.parametrize("form", AS_SAVED)
def test_a_csv_as_people_save_it_reads_as_a_clean_one(tmp_path, form):
    data = load(tmp_path, AS_SAVED[form])
    np.testing.assert_array_equal(data.x, X)
    assert (data.y.tolist(), data.feature_names) == ([1, 0, 1], NAMES)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a,b,y\n1,2,0\n\n3,n/a,1\n", r"row 4, column 'b' .* 'n/a', which is not a finite number"),
        ("Title\na,b,y\n1,,0\n3,4,1\n", r"row 3, column 'b' .* is empty"),
        ("a,b,c\n1,2,3\n4,5\n6,7,8\n", r"row 3, column 'c' .* is empty"),
        ("a,b,y\n1,inf,0\n", r"row 2, column 'b' .* 'inf'"),
        ("a,b,y\n1,1e99,0\n", r"row 2, column 'b' .* '1e99', which is not a finite"),
        ("a,b,y\n1,2,0\n3,4,\n", r"row 3, column 'y' .* has no label"),
        ("a,b,y\n1,2,0.5\n", r"row 2, column 'y' .* not a class"),
        ("id,a,y\nP1,1,0\nP2,2,1\n", r"row 2, column 'id' .* --label or --ignore"),
        ("a,b,y\nmm,kg,-\n1,2,0\n3,4,1\n", r"row 2, column 'a' .* 'mm'"),
        ("a;b;y\n1,5;2,5;0\n3.25;4,5;1\n", r"row 3, column 'a' .* another decimal mark"),
        ("a\tb\ty\n1,234\t5\t0\n", r"may mean 1234 or 1.234.*--decimal"),
        ("a;b;y\n1.234;5;0\n", r"may mean 1234 or 1.234.*--decimal"),
        ("a,b,y\n1,2,0\n1,2,0\n1,5,2,0\n1,2,0\n1,2,0\n", r"row 4 .* has 4 cells"),
        ("a,b,y\n1,5,2,5,0\n1,5,2,5,1\n", r"row 1 .* title, a header or data is unknown"),
        ("1,NA,0\n3,4,1\n", r"row 1 .* 'NA' in column 2.*--header-row"),
        ("1,2\n3,4,1\n3,4,1\n", r"row 1 .* title, a header or data is unknown"),
        ("0,1,2\n3,4,1\n", "counts up in ones"),
        ('a,b,y\n1,2,"cat\n3,4,dog\n', r"row 2 .* quote"),
        ("a,a,y\n1,2,0\n", "2 columns named 'a'"),
        ("a,,y\n1,2,0\n", "column 2 .* no name"),
        ("a,class,y\n1,2,0\n", "which is the label"),
        ("a,y\n1,0\n1,2\n1,NA\n", "row 4, column 'y' .* has no label"),
        ("a,y\n1,0\n1,2\n1,x\n", "row 4, column 'y' .* other labels are numbers"),
        ("1,2\n1.5,2\n3,4\n", "counts up in ones"),
        ("Heat\n1,5\n2,5\n", "title, a header or data is unknown"),
        ("a,y\n1,0\na,b,y\n1,2,0\n1,2,1\n", "row 2 .* title, a header or data is unknown"),
        (",a,y\n1e-3,1,0\n", "column 1 .* no name"),
        ("a,b,y\n", "no rows"),
        ("\n,,\n", "is empty"),
        (saved().encode("cp1252"), "not utf-8 text.*encoding"),
        (saved().encode("utf-16"), "not utf-8 text.*encoding"),
    ],
)
def test_a_bad_or_ambiguous_csv_names_the_cause(tmp_path, content, cause):
    with pytest.raises(jrb.InputError, match=cause):
        load(tmp_path, content)


def test_options_settle_what_is_ambiguous(tmp_path):
    assert load(tmp_path, saved().encode("cp1252"), encoding="cp1252").feature_names == NAMES
    assert load(tmp_path, "Heat\n1,5\n2,5\n", decimal=",").x.tolist() == [[1.5], [2.5]]
    assert load(tmp_path, "x,y,z\n1,0,5\n").y is None
    assert load(tmp_path, "a;y\n1.234;0\n", decimal=",").x.item() == 1234
    assert load(tmp_path, "0,1,2\n3,4,1\n", header_row=0, label="column 3").y.tolist() == [2, 1]
    data = load(
        tmp_path, "a,b\n1,2\nid,400,kind\nP,3,b\nQ,4,a", header_row=3, ignore="id", label="kind"
    )
    assert (data.x.tolist(), data.y.tolist(), data.class_names) == ([[3], [4]], [1, 0], ("a", "b"))
    for options, cause in [
        ({"label": "z"}, "no column 'z'; it has 'width, cm'"),
        ({"max_bytes": 40}, "over max_bytes"),
        ({"size": 8}, "size does not apply"),
        ({"encoding": "morse"}, "encoding is not known"),
    ]:
        with pytest.raises(jrb.InputError, match=cause):
            load(tmp_path, saved(), **options)


def test_no_header_and_numbered_columns_lose_no_row(tmp_path):
    plain = load(tmp_path, "5.1,3.5,setosa\n4.9,3.0,other\n", label="column 3")
    assert (plain.x.shape, plain.class_names) == ((2, 2), ("other", "setosa"))
    numbered = load(tmp_path, ",0,1,2\n0,0.5,1,2\n1,3,4,5\n")
    assert (numbered.x.tolist(), numbered.y) == ([[0.5, 1, 2], [3, 4, 5]], None)


def test_parquet_reads_as_its_csv_does(tmp_path):
    path, columns = tmp_path / "table.parquet", dict(zip(NAMES, X.T, strict=True))

    def read(**changes):
        metadata = {"pandas": '{"index_columns": ["row"]}'}
        pyarrow.parquet.write_table(pa.table(columns | changes, metadata=metadata), path)
        return jrb.load_dataset(path)

    data = read(row=[7, 8, 9], target=pa.array(["b", "a", "b"]).dictionary_encode())
    np.testing.assert_array_equal(data.x, X)
    assert (data.y.tolist(), data.class_names, data.feature_names) == ([1, 0, 1], ("a", "b"), NAMES)
    assert read(y=[True, False, True]).y.tolist() == read(y=[1, -1, 1]).y.tolist() == [1, 0, 1]
    for changes, cause in [
        ({"age": [1, None, 3]}, "row 2, column 'age' .* is empty"),
        ({"town": ["a", "b", "c"]}, "row 1, column 'town' .* 'a'"),
        ({"y": [1, 0, None]}, "row 3, column 'y' .* no label"),
    ]:
        with pytest.raises(jrb.InputError, match=cause):
            read(**changes)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(jrb.InputError, match="truncated"):
        jrb.load_dataset(path)
