"""Synthetic studies for the report tests."""

from skyablate.runs.run_directory import RunDirectory
from synthetic_store import SMALL_DATA_OVERRIDES, make_study, write_store

SPECIAL_NAMES = ["<b>50%_&</b>", "=1+1", "$x$", "a|b", "无人机检测"]
MARKUP_NAMES = ["+ AFF", "[red]x[/] *y* \\z", '_#1 ~^{} `q` "--"']
ROW_NAMES = ["base", *SPECIAL_NAMES, *MARKUP_NAMES]
BETTER_ROW, WORSE_ROW, FAILED_ROW = SPECIAL_NAMES[:3]
UNSTARTED_ROW = MARKUP_NAMES[-1]
FOUR_SCENES = (*SMALL_DATA_OVERRIDES, "data.scenes.val=4")
FAILURE_MESSAGE = "the box loss became nan <script>alert(1)</script>"


def write_edge_case_store(store):
    """Write three seeds of rows that are better, worse, partly failed and not started."""
    paper = {"name": "P", "note": "The paper scored with <its own> tool.", "protocol": []}
    claims = [
        {"text": "+ It is better.", "row": BETTER_ROW, "against": "base", "up": ["map50"]},
        {"text": "So is =1+1.", "row": WORSE_ROW, "against": "base", "up": ["map50"]},
        {"text": "And $x$.", "row": FAILED_ROW, "against": "base", "up": ["map50", "map50_95"]},
    ]
    study = make_study(ROW_NAMES, title="Special <i>names</i> & 100% more", paper=paper, claims=claims)
    study.rows[0].stated.update(map50=0.332)
    study.rows[1].stated.update(map50=0.411, map50_95=0.255)
    study.rows[1].stated_ap50.update({SPECIAL_NAMES[0]: 0.768})
    results = {name: {"classes": tuple(SPECIAL_NAMES), "visdrone": {"map50": 0.987}} for name in ROW_NAMES}
    manifest = write_store(
        store,
        study,
        results=results,
        recalls={BETTER_ROW: 0.95, WORSE_ROW: 0.2},
        overrides=FOUR_SCENES,
        departures=["epochs=10, not 200"],
    )
    failed_run = RunDirectory(store / manifest.rows[FAILED_ROW].runs[2])
    failed_run.result.unlink()
    failed_run.failure.write_text(FAILURE_MESSAGE)
    for run_id in manifest.rows[UNSTARTED_ROW].runs.values():
        for path in (store / run_id).iterdir():
            path.unlink()
    return manifest


def write_demo_store(store, *overrides):
    """Write a `per_class` demo study with two rows, one seed and one claim."""
    claims = [{"text": "It is better.", "row": "+ variant", "against": "base", "up": ["map50"]}]
    study = make_study(["base", "+ variant"], name="small", claims=claims, per_class=True)
    return write_store(store, study, 1, recalls={"+ variant": 0.9}, overrides=(*FOUR_SCENES, *overrides), demo=True)
