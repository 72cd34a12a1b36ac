"""Build a W&B workspace for a set of studies. Only saving it needs a connection."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import wandb
import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as workspaces
from wandb_workspaces import expr

from skyablate.config.schema import Settings
from skyablate.errors import SkyablateError
from skyablate.report.formatting import DEMO_LABEL, METRIC_FORMATS
from skyablate.report.writers.wandb_summary import PLOT_PREFIX, TABLE_KEY
from skyablate.runs.run_directory import RunDirectory
from skyablate.studies.manifest import Manifest
from skyablate.training.loggers.wandb_session import resolve_mode
from skyablate.training.loggers.wandb_state import STEP_KEY

PLOT_NAMES = ("forest", "gflops", "latency", "resolution", "errors", "precision_recall")
SCORE_KEYS = ("map50", "map50_95", "false_detection_rate", "miss_rate")
EPOCH_KEYS = ("box_loss", "objectness_loss", "quality_loss", "distribution_loss", "class_loss", "lr")
STEP_KEYS = ("train/loss", *(f"train/{key}" for key in EPOCH_KEYS if key.endswith("_loss")))
MAX_NAME_LENGTH = 100


def build_workspaces(store: Path, manifests: Sequence[Manifest]) -> list[workspaces.Workspace]:
    """Return one workspace per W&B project of the runs. An empty `entity` means the user's default entity."""
    runs_by_project: dict[tuple[str, str], dict[str, Settings]] = defaultdict(dict)
    for run_id in dict.fromkeys(run_id for manifest in manifests for run_id in manifest.run_ids):
        with suppress(SkyablateError, OSError):  # a run that has not started is not in W&B either
            settings = RunDirectory(store / run_id).read_settings()
            runs_by_project[settings.wandb.entity or "", settings.wandb.project][run_id] = settings
    if not runs_by_project:
        raise SkyablateError(f"cannot build a workspace: no run of the selected studies has started in {store}.")
    return [_build_workspace(entity, project, manifests, runs) for (entity, project), runs in runs_by_project.items()]


def save_workspace(workspace: workspaces.Workspace) -> str:
    """Save `workspace` on the W&B server and return its URL."""
    try:
        if resolve_mode("auto") != "online":
            raise SkyablateError(
                f"the workspace '{workspace.name}' was built but not saved: you are not logged in to W&B, or it is "
                "set to offline. Run `wandb login`, upload any offline runs with `wandb sync`, and repeat this "
                "command. `skyablate report` needs no account."
            )
        workspace.entity = workspace.entity or wandb.Api().default_entity or ""
        return str(workspace.save().url)
    except wandb.Error as error:
        raise SkyablateError(f"W&B rejected the workspace: {error}") from None
    finally:
        wandb.teardown()


def _build_workspace(
    entity: str, project: str, manifests: Sequence[Manifest], runs: dict[str, Settings]
) -> workspaces.Workspace:
    manifests = [manifest for manifest in manifests if runs.keys() & manifest.run_ids]
    # W&B rejects symbols in a workspace's name.
    names = re.sub(r"[^\w, -]", "_", ", ".join(dict.fromkeys(manifest.study.name for manifest in manifests)))
    label = f"{DEMO_LABEL}: " if any(settings.is_demo for settings in runs.values()) else ""
    # Filter by id: a run that several studies use is only in the group of the study that trained it.
    run_filter = expr.Or(
        expr.Config("run_id").isin(list(runs)),
        expr.Config("report").isin([manifest.key for manifest in manifests]),
    )
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name=(label + names)[:MAX_NAME_LENGTH],
        sections=[workspaces.Section(name=name, panels=group, is_open=True) for name, group in _build_panels().items()],
        settings=workspaces.WorkspaceSettings(x_axis="epoch", max_runs=len(runs) + len(manifests)),
        runset_settings=workspaces.RunsetSettings(
            filters=run_filter, pinned_columns=[f"summary:{key}" for key in (*SCORE_KEYS, "parameters", "gflops")]
        ),
    )


def _build_panels() -> dict[str, list[Any]]:
    return {
        "Summary": [
            panels.WeavePanelSummaryTable(table_name=TABLE_KEY),
            *(panels.MediaBrowser(media_keys=[PLOT_PREFIX + plot]) for plot in PLOT_NAMES),
        ],
        "Scores": [panels.BarPlot(title=METRIC_FORMATS[key].heading, metrics=[key]) for key in SCORE_KEYS],
        "Cost": [
            panels.ScatterPlot(title=f"mAP50 against {METRIC_FORMATS[key].heading}", x=key, y="map50")
            for key in ("gflops", "parameters")
        ],
        "Training": [
            panels.LinePlot(title=key, x="epoch", y=[key]) for key in (*SCORE_KEYS[:2], "val/loss", *EPOCH_KEYS)
        ],
        "Training steps": [panels.LinePlot(title=key, x=STEP_KEY, y=[key]) for key in STEP_KEYS],
    }
