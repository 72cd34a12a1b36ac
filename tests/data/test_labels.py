import pytest

from skyablate.errors import SkyablateError
from skyablate.runs.job import read_split
from support import compose_settings, write_visdrone


def read_val_split(root, *overrides):
    return read_split(compose_settings("data=visdrone", f"data.root={root}", *overrides), "val")


def test_merge_classes_relabels_members_and_drops_other_classes(tmp_path):
    annotation_path = write_visdrone(tmp_path) / "VisDrone2019-DET-val" / "annotations" / "val_0.txt"
    annotation_path.write_text("".join(f"{category},0,5,5,1,{category},0,0\n" for category in range(1, 11)))
    split = read_val_split(tmp_path, "classes=vehicles")
    assert (split.classes, split.is_visdrone) == (("vehicle",), False)
    assert split.records[0].boxes[:, 0].tolist() == [4, 5, 6, 9]
    assert split.records[0].labels.tolist() == [0] * 4


@pytest.mark.parametrize(
    ("members", "message"), [("[pedestrain]", "Did you mean 'pedestrian'"), ("[car]", "'car' is in two")]
)
def test_merge_classes_rejects_an_unknown_or_repeated_member(tmp_path, members, message):
    with pytest.raises(SkyablateError, match=message):
        read_val_split(write_visdrone(tmp_path), "classes=vehicles", f"+classes.merge.other={members}")
