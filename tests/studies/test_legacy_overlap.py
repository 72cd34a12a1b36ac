import shutil

from skyablate.analysis.summary import summarise
from skyablate.report.builder import hash_study_results
from skyablate.report.overview import format_conclusion
from skyablate.runs.job import read_split
from skyablate.runs.run_id import hash_split
from skyablate.runs.store import list_runs
from skyablate.studies.measurements import Measurements
from skyablate.utils.progress import Reporter
from support import write_visdrone
from synthetic_store import make_study, write_store


def test_measurements_put_the_overlap_of_a_0_3_1_run_into_the_headline(tmp_path):
    root, store = write_visdrone(tmp_path / "data", train=4, val=3), tmp_path / "runs"
    for number, stem in enumerate(("train_1", "val_1")):
        for path in list(root.rglob(f"{stem}.*")):
            path.rename(path.with_stem(f"clip_{number}"))
    shutil.copy(root / "VisDrone2019-DET-train/images/train_0.png", root / "VisDrone2019-DET-val/images/val_0.png")
    manifest = write_store(store, make_study(["a"]), 1, overrides=("data=visdrone", f"data.root={root}"))
    (run,) = list_runs(store)
    result = run.read_result()
    result["inputs"]["train"] = hash_split(read_split(run.read_settings(), "train"))  # with the shared image
    run.write_result(result)
    digest = hash_study_results(store, manifest)

    Measurements(store, [manifest]).run_pending(Reporter())
    shutil.rmtree(root)
    headline = format_conclusion(summarise(store, manifest))
    assert "trained on 1 of the 3 val images" in headline
    assert "shares 1 sequence with train (1 of its 3 images)" in headline
    assert hash_study_results(store, manifest) != digest
