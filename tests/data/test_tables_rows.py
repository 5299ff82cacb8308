"""What a table's rows and columns say: files, labels, splits and groups."""

import random
from pathlib import Path

import pytest

from ringdance.data.files.label_files import read_labels
from tests.support.tables import labels_of, noted, read, refused, touch, write
from utils import UserError


def table(text, files="a.jpg b.jpg c.jpg d.jpg"):
    """Rows are parted by " / "."""
    touch("data", files)
    write("data/t.csv", text.replace(" / ", "\n"))


def values(**flags):
    return list(labels_of(read(**flags)).values())


def test_names_may_lack_zeros_but_an_exact_name_comes_first():
    table("id,label / 17.0,cat / 0,dog / 5,cat / 05,dog", "00017.jpg 000.png 5.jpg 05.jpg")
    expected = {"00017.jpg": "cat", "000.png": "dog", "5.jpg": "cat", "05.jpg": "dog"}
    assert labels_of(read()) == expected
    touch("data", "017.jpg")
    refused('row 2 of data/t.csv, "17.0" may be 00017.jpg or 017.jpg')


def test_a_missing_file_never_leads_to_its_namesake():
    rows = "x/1.jpg,cat / y/1.jpg,dog / x/2.jpg,cat / gone/1.jpg,emu / y/3.jpg,dog"
    table(rows, "x/1.jpg y/1.jpg y/2.jpg x/2.png y/3.jpg")
    data = read(labels="t.csv")
    assert labels_of(data) == {"x/1.jpg": "cat", "y/1.jpg": "dog", "y/3.jpg": "dog"}
    noted(data, "2 row(s) without a file", '"x/2.jpg" (row 3), "gone/1.jpg" (row 4)')
    noted(data, "2 image(s) have no row", "x/2.png, y/2.jpg")


def test_paths_are_exact_where_folders_repeat_or_differ_in_case():
    table("x/1.jpg,cat / X/1.jpg,dog", "x/1.jpg X/1.jpg old/x/1.jpg")
    assert labels_of(read(labels="t.csv")) == {"x/1.jpg": "cat", "X/1.jpg": "dog"}


def test_an_index_is_not_taken_for_numbered_files():
    table(",id,label / 0,2,0 / 1,0,1 / 2,1,1", "0.jpg 1.jpg 2.jpg")
    assert values() == ["1", "1", "0"]


def test_columns_are_chosen_by_header_or_number_where_two_could_be_meant():
    table("left,right,Hair Colour,size / a.jpg,b.jpg,red,big / c.jpg,d.jpg,grey,small")
    refused('"left", "right"', "--image-column")
    refused('"Hair Colour" (such as "red"), "size"', "--label-column", image_column="right")
    data = read(image_column="2", label_column="hair_colour")
    assert labels_of(data) == {"b.jpg": "red", "d.jpg": "grey"}
    noted(data, 'images in column "right", labels in "Hair Colour"; not used: "left", "size"')
    refused('no column "sice"', "Did you mean size?", image_column="1", label_column="sice")


def test_a_coordinate_is_not_taken_for_the_label():
    table("Image Index,Finding Labels,Spacing[x,y] / a.jpg,Mass,0.1,0.1 / b.jpg,Hernia,0.2,0.2")
    assert values() == ["Mass", "Hernia"]


def test_the_column_of_files_is_never_the_label():
    table("file,kind / a.jpg,cat / b.jpg,dog")
    refused('"file" names the images', "numbered from 1", label_column="1")
    refused('names none of the images in data: its row 2 has "cat"', image_column="kind")


def test_measurements_and_captions_are_classes_only_on_request():
    table("file,size / a.jpg,3 / b.jpg,3.5")
    refused('"size" (such as "3") seems to hold measurements', "--label-column 2")
    assert values(label_column="2") == ["3", "3.5"]
    table("file,text / a.jpg,A dog on grass / b.jpg,Two birds")
    refused("no column of labels", "--label-column")
    names = [f"{number}.jpg" for number in range(20)]
    table(" / ".join(["file,hash", *(f"{name},x{name[:-4]}" for name in names)]), names)
    refused('"hash" (such as "x0") is different in every row')


def test_a_class_name_is_preferred_to_its_number():
    table("file,class_id,class_name / a.jpg,7,cat / b.jpg,3,dog / c.jpg,7,cat")
    assert values() == ["cat", "dog", "cat"]
    table("file,class,category / a.jpg,cat,pet / b.jpg,dog,pet")
    refused("--label-column")


def test_rows_that_are_left_out_or_merged_are_counted():
    rows = "a.jpg,Cat / a.jpg,Cat / b.jpg, / c.jpg,Not sure / d.jpg,cat / e.jpg,NaN"
    table(f"file,label / {rows}", "a.jpg b.jpg c.jpg d.jpg e.jpg")
    data = read(ignore_labels=["not sure", "Skipp"])
    assert labels_of(data) == {"a.jpg": "Cat", "d.jpg": "cat"}
    noted(data, "1 row(s) are merged", '"a.jpg" in row 3')
    noted(data, "2 row(s) have no label", '"b.jpg" in row 4')
    noted(data, '1 "Not sure"')
    noted(data, 'no row has the label "Skipp"')
    noted(data, '"Cat" and "cat"')


SETS = ["cat", "cat+dog", "", "dog+emu"]
MULTI = {
    "flags": "file,emu,cat,dog / a.jpg,0,1,0 / b.jpg,0,1.0,1 / c.jpg,0,0,0 / d.jpg,1,0,1",
    "marks": "file,cat,dog,emu,by / a.jpg,x,,,Al / b.jpg,x,x,,Al / c.jpg,,,,Bo / d.jpg,,x,x,Bo",
    "commas": 'file,tags / a.jpg,cat / b.jpg,"dog, cat" / c.jpg, / d.jpg,"dog,emu"',
    "bare commas": "file,tags / a.jpg,cat / b.jpg,dog,cat / c.jpg, / d.jpg,dog,emu",
    "bars": "a.jpg,cat / b.jpg,cat|dog / c.jpg, / d.jpg,emu|dog",
    "spaces": "id,tags / a,cat / b,cat dog / c, / d,emu dog",
    "plain list": "a.jpg cat / b.jpg cat dog / c.jpg / d.jpg emu dog",
    "lists": "file;labels / a.jpg;['cat'] / b.jpg;['cat' 'dog'] / c.jpg;[] / d.jpg;[dog, emu]",
    "rows": "file,label / a.jpg,cat / b.jpg,dog / d.jpg,dog / b.jpg,cat / c.jpg, / d.jpg,emu",
    "columns": "file,label1,label2 / a.jpg,cat, / b.jpg,dog,cat / c.jpg,, / d.jpg,emu,dog",
}


@pytest.mark.parametrize("text", MULTI.values(), ids=MULTI)
def test_multi_label_layouts_give_the_same_data_and_ask_for_the_flag(text):
    table(MULTI["flags"])
    expected = read(multi_label=True)
    table(text)
    data = read(multi_label=True)
    assert (list(labels_of(data).values()), data.digest) == (SETS, expected.digest)
    refused("--multi-label")


def test_the_separator_is_decided_for_the_whole_column():
    table("file,label / a.jpg,red fox / b.jpg,red fox|red deer / c.jpg,red deer")
    assert values(multi_label=True) == ["red fox", "red deer+red fox", "red deer"]
    table("file,label / a.jpg,red fox / a.jpg,red deer / c.jpg,red deer")
    assert values(multi_label=True) == ["red deer+red fox", "red deer"]
    table('file,label / a.jpg,"fox, red;deer" / b.jpg,deer')
    refused('";" or by ","', "--label-separator", multi_label=True)
    assert values(multi_label=True, label_separator=";") == ["deer+fox, red", "deer"]
    table("file,label / a.jpg,golf / b.jpg,ball / c.jpg,golf ball")
    refused('row 4 of data/t.csv, "golf ball"', "--label-separator none")
    assert values(label_separator="none") == ["golf", "ball", "golf ball"]
    noted(read(multi_label=True, label_separator="comma"), 'no cell has the "comma"')


def test_lists_hold_only_names():
    table("""file;tags / a.jpg;['cat', 'dog'] / b.jpg;[not sure] / c.jpg;[3 14]""")
    for flags in ({}, {"label_separator": ","}):
        assert values(multi_label=True, **flags) == ["cat+dog", "not sure", "14+3"]
    table("""file;tags / a.jpg;{'choices': ['cat', 'dog']} / b.jpg;[{"taxonomy": [["emu"]]}]""")
    assert values(multi_label=True) == ["cat+dog", "emu"]
    for boxes in ('{"bbox": [[1, 2]], "categories": [0]}', "[{'x': 1.5, 'labels': ['cat']}]"):
        table(f"file;label / a.jpg;cat / b.jpg;{boxes}")
        refused("row 3 of data/t.csv", boxes, "neither a class nor a list", multi_label=True)


def test_a_list_of_zeros_and_ones_is_read_by_position():
    table('{"file": "a.jpg", "labels": [0, 0, 1]} / {"file": "b.jpg", "labels": [1, 1, 0]}')
    assert values(multi_label=True) == ["2", "0+1"]
    noted(read(multi_label=True), '"[0, 0, 1]" has 0 or 1 for each class')
    table("file;label / a.jpg;[0, 1] / b.jpg;[1, 0]")
    assert values() == ["1", "0"]


@pytest.mark.parametrize("flags", [{}, {"label_column": "labels"}], ids=str)
def test_predicts_table_for_the_classes_0_and_1(flags):
    header = "path,labels,confidences,probability_0,probability_1"
    table(f"{header} / a.jpg,0,1.0,1.0,0.0 / b.jpg,1,1.0,0.0,1.0 / c.jpg,,,0.0,0.0")
    assert values(multi_label=True, **flags) == ["0", "1", ""]
    table(f"{header} / a.jpg,0;1,1.0;1.0,1.0,1.0 / b.jpg,,,0.0,0.0")
    assert values(multi_label=True, **flags) == ["0+1", ""]


def test_a_single_column_of_zero_and_one_is_no_multi_label_table():
    table("file,sky / a.jpg,1 / b.jpg,0")
    refused('"sky"', "Leave out --multi-label", multi_label=True)
    assert values() == ["1", "0"]


def test_open_images_rows_for_absent_classes_are_no_labels():
    rows = "ImageID,LabelName,Confidence / a,cat,1 / a,dog,1 / b,dog,"
    table(f"{rows}0")
    refused('row 4 of data/t.csv, the column "Confidence" has 0', multi_label=True)
    table(f"{rows}1")
    assert values(multi_label=True) == ["cat+dog", "dog"]


def test_columns_of_zero_and_one():
    table("file,cat,dog,age / a.jpg,1,0,3 / b.jpg,0,1,14 / c.jpg,1,0,5 / d.jpg,0,1,9")
    assert values() == ["cat", "dog", "cat", "dog"]
    assert values(label_column="dog") == ["0", "1", "0", "1"]
    table("file,cat,dog / a.jpg,1,0 / b.jpg,1,1 / c.jpg,1,O / d.jpg,0,1")
    refused('row 4 of data/t.csv, the column "dog" has "O"', multi_label=True)


@pytest.mark.parametrize("name", ["date", "no", "y", "price tag", "target", "photo"])
def test_a_class_may_be_named_like_another_kind_of_column(name):
    table(f"file,apple,fig,{name} / a.jpg,1,0,0 / b.jpg,0,1,0 / c.jpg,0,0,1")
    assert values() == values(multi_label=True) == ["apple", "fig", name]


def test_a_label_of_zero_and_one_beside_remarks():
    table("file,target,blurry,dark / a.jpg,0,1,1 / b.jpg,1,0,0")
    assert values() == ["0", "1"]
    table("file,label_cat,label_dog,blurry / a.jpg,1,0,1 / b.jpg,1,1,0")
    assert values(multi_label=True) == ["label_cat", "label_cat+label_dog"]


def test_a_soft_label_is_never_a_class():
    table("file,cat,dog / a.jpg,1,0.25 / b.jpg,0,0.5")
    refused("must hold 0 or 1", multi_label=True)
    refused('row 2 of data/t.csv, the column "dog" has "0.25"', label_column="cat,dog")


def test_numbers_as_numpy_writes_them_and_gaps_among_zeros():
    table("a.jpg 1.200000e+01 / b.jpg 0.000000e+00 / c.jpg 12")
    assert values() == ["12", "0", "12"]
    table("file,cat,dog / a.jpg,1e+00,0 / b.jpg,NaN,1 / c.jpg,0,1")
    assert values(multi_label=True) == ["cat", "dog", "dog"]
    noted(read(multi_label=True), '1 empty cell(s) count as 0, such as "cat" in row 3')


def test_no_other_column_stands_in_for_an_empty_one():
    table("file,label,place / a.jpg,,here / b.jpg,,there")
    refused("no column of labels", '"label" is empty')


def test_ignored_labels_under_multi_label():
    table(MULTI["flags"])
    data = read(multi_label=True, ignore_labels=["cat"])
    assert labels_of(data) == {"b.jpg": "dog", "c.jpg": "", "d.jpg": "dog+emu"}


def splits_of(**flags):
    data = read(**flags)
    return [" ".join(labels_of(data, split)) for split in ("train", "val", "test")]


def test_a_column_of_splits():
    table("file,label,Set / a.jpg,x,TRAIN / b.jpg,y,training / c.jpg,x,dev / d.jpg,y,Test")
    assert splits_of() == ["a.jpg b.jpg", "c.jpg", "d.jpg"]
    assert splits_of(split_column="none") == ["a.jpg b.jpg c.jpg d.jpg", "", ""]
    table("file,label,is_valid / a.jpg,x,False / b.jpg,y,False / c.jpg,x,True")
    assert splits_of() == ["a.jpg b.jpg", "c.jpg", ""]
    table("file,label,is_test / a.jpg,x,0 / b.jpg,y,0 / c.jpg,x,1")
    assert splits_of() == ["a.jpg b.jpg", "", "c.jpg"]
    table("file,label,Use / a.jpg,x,Training / b.jpg,y,Training / c.jpg,x,PublicTest")
    assert splits_of() == ["a.jpg b.jpg", "", "c.jpg"]
    table("file,label,folder,split / a.jpg,x,test,train / b.jpg,y,train,val")
    assert splits_of() == ["a.jpg", "b.jpg", ""]
    table("file,label,split / a.jpg,x,train / b.jpg,y,trian")
    refused('row 3 of data/t.csv, the column "split" has "trian"')
    table("file,label,split / a.jpg,x,train / b.jpg,y,train / a.jpg,x,val")
    refused('rows 2 and 4 of data/t.csv, "a.jpg" is for both training and validation')


def test_splits_tell_namesakes_apart_and_folders_give_splits():
    files = "train/1.jpg train/2.jpg test/1.jpg"
    table("file,label,split / 1.jpg,x,train / 2.jpg,y,val / 1.jpg,y,test", files)
    assert splits_of() == files.split()
    table("train/1.jpg,x / train/2.jpg,y / test/1.jpg,y", files)
    assert splits_of() == ["train/1.jpg train/2.jpg", "", "test/1.jpg"]
    assert splits_of(split_column="none") == ["test/1.jpg train/1.jpg train/2.jpg", "", ""]
    table("1.jpg,x / 2.jpg,y", files)
    refused("may be test/1.jpg or train/1.jpg", "--train-dir")


def test_groups():
    rows = "a.jpg,x,7,train / b.jpg,y,,train / c.jpg,x,7.0,val / d.jpg,y,,val"
    table(f"file,label,patient,split / {rows}")
    data = read(group_column="patient")
    assert (data.train.groups.tolist(), data.val.groups.tolist()) == ([0, 1], [0, 2])
    noted(data, "1 group(s) have images in two of the given splits", '"7"')
    noted(data, "2 image(s) have no group")
    table("file,label,patient_id / a.jpg,x,1 / b.jpg,y,2 / a.jpg,x,2")
    noted(read(), "--group-column patient_id")
    refused("rows 2 and 4", 'groups "1" and "2"', group_column="patient_id")


def test_the_order_of_rows_changes_nothing_over_several_chunks(monkeypatch):
    monkeypatch.setattr("ringdance.data.tables.text_tables.CHUNK_ROWS", 7)
    chance = random.Random(0)
    truth = {f"{n}.jpg": sorted(chance.sample("pqrs", chance.randrange(4))) for n in range(60)}
    rows = [f"{name},{'|'.join(tags)},{chance.randrange(9)}" for name, tags in truth.items()]
    found = []
    for _ in range(2):
        chance.shuffle(rows)
        table(" / ".join(["file,tags,site", *rows]), truth)
        found.append(read(multi_label=True, group_column="site"))
        assert labels_of(found[-1]) == {name: "+".join(tags) for name, tags in truth.items()}
    assert found[0].digest == found[1].digest
    assert found[0].train.groups.tolist() == found[1].train.groups.tolist()


def val_labels(text, names="a.jpg b.jpg", classes="0 1", encoding="utf-8"):
    write("v.csv", text.replace(" / ", "\n").encode(encoding))
    return read_labels(Path("v.csv"), names.split(), classes.split())


@pytest.mark.parametrize(
    "text",
    [
        "file,label / a.jpg,0.0 / b.jpg,1.0",
        "annotator,choice,image / 1,0,/data/upload/3/0a1b2c3d-a.jpg / 1,1,/data/upload/3/b.jpg",
        "file,label,code / a.jpg,cat,0 / b.jpg,dog,1",
        "a,0 / b.jpg,1",
        "a.jpg 0 sunny / b.jpg 1 rainy",
        "file,0,1 / a.jpg,1,0 / b.jpg,0,1",
        '{"file": "a.jpg", "label": 0} / {"file": "b.jpg", "label": 1}',
    ],
)
def test_val_labels_are_read_by_the_header(text):
    assert val_labels(text) == ["0", "1"]


def test_val_labels_may_lack_leading_zeros():
    assert val_labels("id,label / 18,1 / 17,2", "00017.jpg 00018.jpg", "01 02") == ["02", "01"]


def test_val_labels_give_the_cause():
    with pytest.raises(UserError, match="row 2 has no, and no training class"):
        val_labels("annotation_id,annotator,choice,image / 0,1,no,a.jpg / 1,1,yes,b.jpg")
    with pytest.raises(UserError, match="UTF-8"):
        val_labels("a.jpg,ねこ / b.jpg,いぬ", classes="ねこ いぬ", encoding="cp932")
