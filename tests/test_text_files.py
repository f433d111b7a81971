"""CSV and class-name files, as people and spreadsheets write them."""

from pathlib import Path

import pytest
import tiny

from ggl import UserError
from ggl.data.readers.discover import discover
from ggl.data.readers.name_files import names_from_file


def table(text, encoding="utf-8"):
    for name in ("a", "b"):
        tiny.picture(Path(f"data/img/{name}.png"))
    Path("data/labels.csv").write_bytes(text.encode(encoding))
    return discover(Path("data/labels.csv"))


@pytest.mark.parametrize(
    "text",
    [
        "path,label\nimg/a.png,café\nimg/b.png,7\n",
        "img/a.png,café\nimg/b.png,7",
        "\ufeffPath;Label\r\nimg\\a.png;café\r\nimg\\b.png;7,0\r\n;\r\n",
        "Class Name\tFile\ncafé\timg/a.png\n\n7.0\t./img/b.png\n",
        'My photos, 2024\n\n"path", "label"\n"img/a.png", "cafe\u0301 "\n img/b.png , 7\n',
        ",file,label,notes\n0,img/a.png,café,nice; sharp\n1,img/b.png,7\n2,img/b.png,7,\n",
        "sep=;\npath;label;;\nimg/a.png;café;;\nimg/b.png;7;;\n",
        'path,label,notes,dataset\nimg/a.png,café,"two\nlines, short",voc\nimg/b.png,7,5",voc',
        'path,label,notes\nimg/a.png,café,"soft\n\nred, ""big"", wet, old"\nimg/b.png,7,\n',
        'notes,path,label\n"like\nimg/b.png",img/a.png,café\n,img/b.png,7\n',
        "path,label,is_validated\nimg/a.png,café,True\nimg/b.png,7,False\n",
        "path,label,invalid\nimg/a.png,café,0\nimg/b.png,7,1\n",
        "filename,7,café,train,test tube\nimg/a.png,0,1,0,0\nimg/b.png,1,0,0,0\n",
        "filename, 7, café, label\nimg/a.png, 0, 1, 0\nimg/b.png, 1, 0, 0\n",
        "filename,7,café,label,notes\nimg/a.png,0,1.0e+00,0,x\nimg/b.png,1,0,0,y\n",
        "id,label\na,café\nb,7\n",
        "image_id,label\na.png,café\nimg/b,7\n",
        "path,label\rimg/a.png,café\rimg/b.png,7\r",
    ],
)
def test_tables_that_mean_the_same(text):
    found = [(Path(item.path).name, item.label) for item in table(text).splits["all"]]
    assert found == [("a.png", "café"), ("b.png", "7")]


def test_a_split_column():
    splits = table("path,label,split\nimg/a.png,x,Train\nimg/b.png,y,test\n").splits
    assert {name: items[0].label for name, items in splits.items()} == {"train": "x", "test": "y"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("path,label\nimg/a.png,cat\nimg/b.png,\n", "line 3.*no label"),
        ("path,label\nimg/a.png,cat\nimg/c.png,dog\n", "line 3.*img/c.png"),
        ("path,label\nimg/c.gif,dog\nimg/a.png,cat\nimg/b.png,dog\n", "line 2.*img/c.gif"),
        ("path,label\nimg/a.png,cat\nimg/b.png,Cat\n", "line 3.*one way"),
        ("path,label\nimg/a.png,cat\nimg/a.png,dog\n", "line 3.*repeats"),
        ("path,label\nimg/a.png,cat\nimg/b.png,dog, small\n", "line 3.*quotes"),
        ('path,label\nimg/a.png,"cat\nimg/b.png,dog\n', "line 2.*quote"),
        ('path,label,notes\nimg/a.png,cat,"big\nimg/b.png,dog\n', "line 2.*quote"),
        ('path,label,notes\nimg/a.png,cat,"big\nimg/b.png,dog,5"\n', "line 2.*quote"),
        ('id,label,notes\na,cat,"big\nb,dog,5"\n', "line 2.*quote"),
        ('notes,id,label\n"big,a,cat\n5",b,dog\n', "line 2.*quote"),
        ('path,label,"notes\nimg/a.png,cat,5"\nimg/b.png,dog,\n', "line 1.*quote"),
        ("path,label,dataset\nimg/a.png,x,tr\nimg/b.png,y,te\n", "line 2: 'tr' under dataset"),
        ("path,label,test\nimg/a.png,x,\nimg/b.png,y,x\n", "line 2: '' under test"),
        ("path,label,test_row\nimg/a.png,x,0\nimg/b.png,y,1\n", "line 2: '0' under test_row"),
        ("filename,bus,train\nimg/a.png,1,0\nimg/b.png,1,1\n", "line 3.*one-hot"),
        ("path,label,partition\nimg/a.png,x,train\nimg/b.png,y,\n", "line 3: '' under partition"),
        ("path,label,dataset\nimg/a.png,x,train\nimg/b.png,y,eval\n", "line 3: 'eval'"),
        ("path,label,is_valid\nimg/a.png,x,True\nimg/b.png,y,\n", "line 3: '' under is_valid"),
        ("filename,cat,label\nimg/a.png,1,0\nimg/b.png,1,1\n", "line 3.*one-hot"),
        ("path,label\nimg/c,dog\nimg/a.png,cat\n", "line 2.*img/c"),
        ("path,partition\nimg/a.png,train\nimg/b.png,test\n", "which columns"),
        ("path,x,y\nimg/a.png,1,2\n", "which columns"),
        ("path\nimg/a.png\n", "a label on each row"),
        ("", "a label on each row"),
    ],
)
def test_ambiguous_tables_name_the_cause(text, cause):
    with pytest.raises(UserError, match=cause):
        table(text)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_other_encodings_are_refused_with_the_remedy(encoding):
    with pytest.raises(UserError, match="save it as UTF-8"):
        table("path,label\nimg/a.png,café\n", encoding)


def named(text, name="names.txt", ids=("0", "1")):
    Path(name).write_bytes(text.encode())
    return names_from_file(Path(name), ids)


@pytest.mark.parametrize(
    "text",
    [
        "sea horse\ncafé",
        "\ufeff sea horse \r\n\r\ncafé\r\n\r\n",
        "id,name\n1,café\n0,sea horse\n2,unused\n",
        '"0";"sea horse";\n"1";"café";\n',
        "Classes\n\nNotes;Name;ID\nx;sea horse;0\ny;café;1\n",
        ",category_id,name\n0,1,café\n1,0,sea horse\n",
        "index,code,name\n0,1,café\n1,0,sea horse\n",
        ",name,notes\n0,sea horse,x\n1,café,y\n",
        'id,name,notes\n0,sea horse,"small\nslow, shy, odd"\n1,café,\n',
        'id,name\n0,"sea\nhorse"\n1,café\n',
        "1 - café\n0 - sea horse\n",
        "0\tsea horse\n1\tcafé\n",
        "# classes\n00 sea horse\n01: café\n",
    ],
)
def test_name_files_that_mean_the_same(text):
    assert named(text) == {"0": "sea horse", "1": "café"}


@pytest.mark.parametrize("text", ['["a", "b"]', '{"1": "b", "0": "a"}'])
def test_names_as_json(text):
    assert named(text, "names.json") == {"0": "a", "1": "b"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("name\na\nb\n", "3 names for 2"),
        ("1,a\n2,b\n", "class 0"),
        ("0,a,x\n1,b,y\n", "extra cells"),
        (",category_id,name\n0,1,a\n1,2,b\n", "class 0"),
        ("id,rank,name\n0,1,a\n1,0,b\n", "which column"),
        ('0,"a\nb"\n1,c\n', "quotes"),
        ('id,name\n0,"a\n2,b"\n1,c\n', "quote"),
        *[(f"cat{x}1\ndog{x}0\n", "id,name") for x in (": ", "=", " ", " - ", "|")],
        ("cat (2)\ndog (1)\n", "id,name"),
        ("1. cat\n0. dog\n", "id,name"),
        ("cat: 1\ndog\n", "id,name"),
        ("0,a\n0,b\n1,c\n", "twice"),
    ],
)
def test_ambiguous_name_files_name_the_cause(text, cause):
    with pytest.raises(UserError, match=cause):
        named(text)


@pytest.mark.parametrize(
    ("ids", "text"),
    [(["cat", "dog"], "dog\ncat"), (["cat", "dog"], "0,cat\n1,dog"), (["0", "1"], "cat,0\ndog,1")],
)
def test_names_are_never_paired_by_guesswork(ids, text):
    with pytest.raises(UserError, match="write"):
        named(text, ids=ids)


def test_a_split_column_is_known_by_its_cells():
    text = "file,labels,data set\nimg/a.png,x,train\nimg/b.png,y,test\n"
    assert table(text).splits.keys() == {"train", "test"}


@pytest.mark.parametrize(
    ("head", "cells", "other"),
    [
        ("is_valid", "False True", "val"),
        ("is_train", "1 0", "test"),
        ("use", "train dev", "val"),
        ("test", "0 1", "test"),
        ("valid", "no yes", "val"),
        ("holdout", "FALSE TRUE", "test"),
        ("in_test", "N Y", "test"),
        ("train", "True False", "test"),
    ],
)
def test_split_columns_by_other_names(head, cells, other):
    text = "path,label,{}\nimg/a.png,x,{}\nimg/b.png,y,{}\n".format(head, *cells.split())
    assert {name: i[0].label for name, i in table(text).splits.items()} == {
        "train": "x",
        other: "y",
    }


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("path,label,test\nimg/a.png,0,0\nimg/b.png,1,1", {"train": "0", "test": "1"}),
        ("path,x,y,test\nimg/a.png,1,0,0\nimg/b.png,0,1,1", {"train": "x", "test": "y"}),
        ("path,x,train,is_test\nimg/a.png,1,0,0\nimg/b.png,0,1,1", {"train": "x", "test": "train"}),
    ],
)
def test_a_split_flag_among_labels_of_0_and_1(text, expected):
    assert {name: items[0].label for name, items in table(text).splits.items()} == expected


def test_a_split_flag_in_json():
    tiny.picture(Path("a.png"))
    Path("metadata.jsonl").write_text('{"file_name": "a.png", "label": "x", "in_test": true}')
    assert discover(Path()).splits.keys() == {"test"}


def test_a_list_of_names_may_hold_some_numbers():
    assert named("Boeing 737\nglider") == {"0": "Boeing 737", "1": "glider"}


def test_a_bare_name_never_means_a_test_image_or_either_of_two():
    for folder in ("train", "test"):
        tiny.picture(Path(f"d/{folder}/1.png"))
    Path("d/trainLabels.csv").write_text("id,label\n1,frog\n")
    (item,) = discover(Path("d/trainLabels.csv")).splits["all"]
    assert Path(item.path).parent.name == "train"
    tiny.picture(Path("d/train/1.jpg"))
    with pytest.raises(UserError, match="line 2: several images"):
        discover(Path("d/trainLabels.csv"))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metadata.jsonl", '{"file_name": "a.png", "label": "cat", "text": ""}\n\n'),
        ("metadata.csv", "file_name,label\na.png,cat\n"),
        ("_classes.csv", "filename, cat, label\na.png, 1, 0\n"),
    ],
)
def test_folders_that_bring_their_label_file(name, text):
    for split in ("train", "valid"):
        tiny.picture(Path(f"d/{split}/a.png")).with_name(name).write_text(text)
    splits = discover(Path("d")).splits
    assert {name: i[0].label for name, i in splits.items()} == {"train": "cat", "val": "cat"}
    assert discover(Path("d/train", name)).names == {"cat": "cat"}


def test_a_bad_line_of_json_is_named():
    Path("metadata.jsonl").write_text('{"file_name": "a", "label": 1}\n{"file_name": "b"}')
    with pytest.raises(UserError, match="line 2"):
        discover(Path())


def test_numbered_folders_take_names_in_numeric_order():
    tiny.class_folders(Path("d"), 1, classes=["10", "2"])
    Path("names.txt").write_text("two\nten\n")
    assert discover(Path("d"), Path("names.txt")).names == {"2": "two", "10": "ten"}
