from collections import Counter

import pytest

from gemmsmith.bench.shapes import SHIPPED, Shape, read_shapes

CLEAN = "suite,name,m,n,k,trans_a,trans_b,batch\nmine,café,1,20,300,0,1,1\nmine,two,4,5,6,1,0,7\n"
EXPECTED = [
    Shape(suite="mine", name="café", m=1, n=20, k=300, trans_b=True),
    Shape(suite="mine", name="two", m=4, n=5, k=6, trans_a=True, batch=7),
]


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "shapes.csv").write_bytes(text.encode(encoding))
        return read_shapes(tmp_path / "shapes.csv")

    return read


def test_the_shipped_suites():
    counts = Counter(shape.suite for shape in read_shapes(SHIPPED))
    assert counts == {"square": 13, "models": 18, "decode": 16, "unaligned": 6, "narrow": 7, "deepbench": 16}


VARIANTS = {
    "clean": CLEAN,
    "bom": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "semicolons": "sep=;\n" + CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " , "),
    "header case": CLEAN.replace("suite,name,m,n,k,trans_a", "Suite,NAME,M,N,K,Trans A"),
    "empty rows": CLEAN.replace("\n", "\n\n,,,,,,,\n"),
    "title and comment": "My shapes, March\n\n" + CLEAN + "# mine,three,1,1,1,0,0,1\n",
    "trailing commas": CLEAN.replace("\n", ",,\n"),
    "quotes": CLEAN.replace("two", '"two"').replace("300", '"300"'),
    "spreadsheet values": CLEAN.replace("300,0,1,1", "300.0,FALSE,TRUE,"),
    "repeated header": CLEAN + CLEAN.splitlines()[0],
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_file_as_people_save_it(read, variant):
    assert read(VARIANTS[variant]) == EXPECTED


def test_only_the_sizes_are_needed_in_any_order(read):
    assert read("k,m,n\n3,1,2") == [Shape(m=1, n=2, k=3)]


def test_an_unknown_column_is_not_dropped_in_silence(read):
    with pytest.warns(UserWarning, match="ignoring the column 'batch_size'"):
        assert read("m,n,k,batch_size\n1,2,3,4") == [Shape(m=1, n=2, k=3)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header"),
        ("m,n\n1,2", "no header"),
        ("m,n,k\n", "no shapes"),
        ("m,n,k,M\n1,2,3,4", "line 1: the column m appears twice"),
        ("title\nm,n,k\n\n1,2,x", "line 4: k is 'x'"),
        ("m,n,k\n1,2", "line 2: k is ''"),
        ("m,n,k\n0,2,3", "line 2: m is '0'"),
        ("m;n;k\n4.000;2;3", "line 2: m is '4.000'"),
        ("m,n,k\n4,096,2,3", "line 2: 4 values"),
        ("m,n,k,trans_a\n1,2,3,2", "line 2: trans_a is '2'"),
    ],
)
def test_a_fault_is_named_with_its_line(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_other_encodings_get_a_remedy(read, encoding):
    with pytest.raises(ValueError, match="Save it as CSV in UTF-8"):
        read(CLEAN, encoding)
