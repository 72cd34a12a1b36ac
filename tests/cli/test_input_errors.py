"""Invalid input gives a one-line error message before training starts."""

import pytest

from support import TINY, write_visdrone

# These need several compositions, or a child process that builds the model.
SLOW_CASES = [
    ("-m neck=aff,awf,bifnp", "Did you mean 'bifpn'?"),
    ("atention=se", "there is no key 'atention'. Did you mean 'attention'?"),
    ("epoch=3", "Did you mean 'epochs'?"),
    ("+epoch=3", "Did you mean 'epochs'?"),
    ("lr=0.1", "Did you mean 'optimizer.lr'?"),
    ("loss.gamma=1", "loss=ciou has no key 'loss.gamma'"),
    ("weights=missing.pt", "weights: 'missing.pt' is neither a file"),
    ("data.root=somewhere", "data=visdrone"),
    ("+neck.nmae=3", "there is no key 'neck.nmae'"),
    ("+loss.gama=3", "there is no key 'loss.gama'"),
    ("+attention.reduction=4", "'attention.reduction' would have no effect"),
    ("+augment.transforms.flip.q=1", "augment.transforms.flip.q"),
    ("block._target_=no_such.Block", "import no_such.Block: No module named 'no_such'. Run the command"),
    ("-m attention=cbam attention.kernel=7,4", "kernel must be a positive odd number, not 4"),
    ("optimizer.lr=-1", "optimizer"),
    ("+augment.transforms.x={_target_:albumentations.Normalize}", "must preserve dtype and shape"),
    ("device=cuda:99", "device=cuda:99"),
]


def assert_rejected(result, store, *substrings):
    assert result.status == 2
    (line,) = result.err.splitlines()
    for substring in substrings:
        assert substring in line
    assert not list(store.glob("*/config.yaml"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("neck=bifnp", "neck has no option 'bifnp'. Did you mean 'bifpn'?"),
        ("model=yolov5", "model has no option 'yolov5'"),
        ("attention=mine", "DIR/attention/, and needs --config-dir DIR"),
        ("neck=3", "must name an option"),
        ("epochs=0", "epochs=0"),
        ("batch_size=many", "batch_size=many"),
        ("resolution=100", "an input of 30 px"),
        ("resolution=1000000", "from 64 to 8192"),
        ("neck=aff,awf", "-m"),
        ("-m seed=range(6000)", "6,000 jobs; the limit is 5,000"),
        ("neck=[aff,bifpn]", "-m neck=aff,bifpn"),
        ("-m seed=range(0)", "no jobs"),
        ("seeds=3", "-m seed=0,1,2"),
        ("resolution=214 levels=p3_p6", "from 65 to"),
        ("neck", "not of the form key=value"),
        ("hydra/launcher=nonesuch", "nonesuch"),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in SLOW_CASES),
    ],
)
def test_train_rejects_invalid_override(skyablate, tmp_path, arguments, message):
    result = skyablate("train", *TINY, f"store={tmp_path}", *arguments.split())
    assert_rejected(result, tmp_path, message)


def test_train_rejects_unset_data_root(skyablate, tmp_path):
    assert_rejected(skyablate("train", "data=yolo", f"store={tmp_path}"), tmp_path, "data.root has no value")


def test_train_rejects_missing_data_directory(skyablate, tmp_path):
    result = skyablate("train", "data=visdrone", f"data.root={tmp_path / 'absent'}", f"store={tmp_path}")
    assert_rejected(result, tmp_path, str(tmp_path / "absent"))


@pytest.mark.parametrize("row", ["1,2,three,4,1,4,0,0", "1,7,10,10,20,20,1,4,0,0"])
def test_train_rejects_malformed_label_row(skyablate, tmp_path, row):
    root = write_visdrone(tmp_path / "set")
    with (root / "VisDrone2019-DET-val" / "annotations" / "val_1.txt").open("a") as file:
        file.write(row)
    result = skyablate("train", "data=visdrone", f"data.root={root}", f"store={tmp_path}")
    assert_rejected(result, tmp_path, "val_1.txt", "line 4")


def test_study_rejects_unknown_name(skyablate, tmp_path):
    assert_rejected(skyablate("study", "lsa_ablatoin"), tmp_path, "Did you mean 'lsa_ablation'?")


def test_train_rejects_store_that_is_a_file(skyablate, tmp_path):
    (tmp_path / "file").touch()
    assert_rejected(skyablate("train", *TINY, f"store={tmp_path / 'file'}"), tmp_path, str(tmp_path / "file"))
