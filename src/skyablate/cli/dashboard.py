"""`skyablate dashboard`."""

from pathlib import Path

from skyablate.cli.arguments import Store, StudyNames


def save_dashboard(names: StudyNames = None, store: Store = Path("runs")) -> None:
    """Save a W&B workspace that shows the runs and summaries of studies and sweeps. Requires `wandb login`."""
    from skyablate.report.writers.wandb_workspace import build_workspaces, save_workspace
    from skyablate.studies.manifest import manifests_in

    store = store.expanduser()
    for workspace in build_workspaces(store, manifests_in(store, names or ())):
        print(f"{workspace.name}: {save_workspace(workspace)}")
