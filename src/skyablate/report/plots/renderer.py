"""Select the plots of a report, caption them and save their files."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from skyablate.analysis.diagnostics import StudyDiagnostics
from skyablate.analysis.image_comparison import ImageComparison
from skyablate.analysis.summary_types import StudySummary
from skyablate.errors import SkyablateError
from skyablate.report.document import Plot
from skyablate.report.formatting import DEMO_LABEL, METRIC_FORMATS, join_alternatives, select_gflops_metric
from skyablate.report.plots import charts, style
from skyablate.report.plots.class_curves import plot_class_panels, plot_row_curves
from skyablate.report.plots.label_distribution import describe_label_distribution, plot_label_distribution
from skyablate.report.plots.saving import save_figure
from skyablate.report.plots.side_by_side import plot_side_by_side
from skyablate.report.tables.diagnostics import CONFUSION_NOTE

PLOT_DIRECTORY = "pictures"
MAX_STEM_LENGTH = 60
CURVE_NOTE = "At IoU 0.5, averaged over seeds. The area under a curve is its AP50."
BOX_NOTE = (
    "TP: detected objects, FN: missed objects, FP: false detections, at IoU 0.5 and each run's confidence threshold. "
    "The lower strip enlarges the white frame."
)


@dataclass(frozen=True)
class PlotRenderer:
    """Each `render_*` method saves plots under `output_directory` and yields them, skipping those that lack data."""

    output_directory: Path
    summary: StudySummary
    diagnostics: StudyDiagnostics

    def render_differences(self) -> Iterator[Plot]:
        caption = "No difference is tested, so none has an interval."
        if any(row.verdict for row in self.summary.rows):
            caption = "Paired by seed; the 95% intervals hold for all rows at once. Filled points exclude zero."
            if any(row.is_external for row in self.summary.rows):
                caption = caption.replace("by seed", "by seed, except where a row is external")
            if any(not row.verdict and row.differences for row in self.summary.rows):
                caption += " A dotted line marks a difference that is not tested."
        title = f"Difference from {self.summary.baseline.name}"
        yield from self._save_figure("forest", charts.plot_seed_forest(self.summary), title, caption)

    def render_bootstrap(self) -> Iterator[Plot]:
        figure = charts.plot_bootstrap_forest(self.diagnostics)
        caption = "95% bootstrap intervals. They leave out the variance between seeds, and so are no verdict."
        yield from self._save_figure("bootstrap", figure, "Difference, over resampled images", caption)

    def render_resolution(self) -> Iterator[Plot]:
        figure = charts.plot_accuracy_by_resolution(self.summary)
        caption = f"Each size is trained anew.{self._error_bar_note}"
        yield from self._save_figure("resolution", figure, "Accuracy against input size", caption)

    def render_costs(self) -> Iterator[Plot]:
        summary, caption = self.summary, f"Up and to the left is better.{self._error_bar_note}"
        metric = select_gflops_metric(summary.conditions.input_size)
        figure = charts.plot_accuracy_by_cost(summary, summary.rows, metric, METRIC_FORMATS[metric].heading)
        yield from self._save_figure("gflops", figure, "Accuracy against computation", caption)
        x_label = f"Latency (ms) on {', '.join(summary.conditions.devices)}"
        figure = charts.plot_accuracy_by_cost(summary, summary.rows, "latency_ms", x_label)
        yield from self._save_figure("latency", figure, "Accuracy against latency", caption)

    def render_training_curves(self) -> Iterator[Plot]:
        caption = "The sum of the terms, averaged over seeds. Its scale varies with loss, head and input size."
        yield from self._save_figure("loss", charts.plot_loss_curves(self.summary), "Loss", caption)
        caption = "Of the averaged (EMA) weights. A curve that still rises at the end asks for more epochs."
        yield from self._save_figure("training", charts.plot_accuracy_curves(self.summary), "Accuracy", caption)

    def render_errors(self) -> Iterator[Plot]:
        figure = charts.plot_error_counts(self.diagnostics)
        caption = "False detections of four kinds, and objects at which none was aimed."
        yield from self._save_figure("errors", figure, "Errors of each row", caption)
        figure = charts.plot_precision_recall(self.summary, self.diagnostics)
        caption = "All classes pooled, at IoU 0.5, for each row's first seed."
        yield from self._save_figure("precision_recall", figure, "Precision against recall", caption)

    def render_confusion_matrices(self, *row_names: str) -> Iterator[Plot]:
        for name in filter(self.diagnostics.rows.__contains__, row_names):
            figure = charts.plot_confusion_matrix(name, self.diagnostics.rows[name])
            stem = f"confusion_row{self._get_row_number(name)}"
            yield from self._save_figure(stem, figure, f"Confusion: {name}", CONFUSION_NOTE)

    def render_class_panels(self) -> Iterator[Plot]:
        if curves := {name: row.class_curves for name, row in self.diagnostics.rows.items()}:
            figure = plot_class_panels(curves, style.assign_row_styles(self.summary))
            caption = CURVE_NOTE + self._describe_omitted_classes(next(iter(curves)))
            yield from self._save_figure("pr_classes", figure, "Precision against recall, by class", caption)

    def render_row_curves(self, row_name: str) -> Iterator[Plot]:
        if row := self.diagnostics.rows.get(row_name):
            figure, stem = plot_row_curves(row_name, row.class_curves), f"pr_row{self._get_row_number(row_name)}"
            caption = f"{CURVE_NOTE} The legend gives it in percent.{self._describe_omitted_classes(row_name)}"
            yield from self._save_figure(stem, figure, f"Precision against recall: {row_name}", caption)

    def render_label_distribution(self) -> Iterator[Plot]:
        if labels := self.diagnostics.labels:
            figure, caption = plot_label_distribution(labels), describe_label_distribution(labels)
            yield from self._save_figure("labels", figure, "Label distribution", caption)

    def render_named_images(self) -> Iterator[Plot]:
        """Yield the ground truth and the detections of every row, on each image that the study names."""
        stems: set[str] = set()
        for number, comparison in enumerate(self.diagnostics.named_images, 1):
            stem = "detections_" + re.sub(r"[^\w-]", "_", comparison.record.name)[-MAX_STEM_LENGTH:]
            stem += f".{number}" * (stem.casefold() in stems)
            stems.add(stem.casefold())
            omitted = ", ".join(f"“{name}”" for name in self.diagnostics.rows if name not in comparison.rows)
            note = f". Omitted for having other images or labels: {omitted}" * bool(omitted)
            title = f"Detections on {comparison.record.name}"
            yield from self._save_comparison(stem, comparison, title, note, (".jpg", ".png", ".pdf"))

    def render_disagreements(self, row_name: str, max_count: int, *, is_preview: bool = False) -> Iterator[Plot]:
        """Yield up to `max_count` images on which the detections of `row_name` and the baseline differ most.

        With `is_preview`, only the JPEG file that the pages show is written.
        """
        row, title = self.diagnostics.rows.get(row_name), f"{self.summary.baseline.name} beside {row_name}"
        for number, comparison in enumerate(row.disagreements[:max_count] if row else (), 1):
            stem = f"side_by_side_row{self._get_row_number(row_name)}_{number}"
            note = f": they differ on {comparison.disagreement_count} objects and false detections"
            suffixes = (".jpg",) if is_preview else (".jpg", ".png", ".pdf")
            yield from self._save_comparison(stem, comparison, title, note, suffixes)

    def _save_comparison(
        self, stem: str, comparison: ImageComparison, title: str, note: str, suffixes: Sequence[str]
    ) -> Iterator[Plot]:
        try:
            figure, column_count = plot_side_by_side(comparison)
        except SkyablateError:
            return  # the image file was corrupted or deleted after scoring
        seeds = join_alternatives(dict.fromkeys(row.seed for row in comparison.rows.values()))
        caption = f"{comparison.record.image.path.name}, seed {seeds}{note}. {BOX_NOTE}"
        for plot in self._save_figure(stem, figure, title, caption, suffixes):
            yield replace(plot, panel_count=column_count, has_dataset_image=True)

    def _describe_omitted_classes(self, row_name: str) -> str:
        curves = self.diagnostics.rows[row_name].class_curves
        if len(curves.by_class) == curves.class_count:
            return ""
        return (
            f" Shown are the {len(curves.by_class)} classes with the most objects, and the mean of all "
            f"{curves.class_count:,}."
        )

    @property
    def _error_bar_note(self) -> str:
        return (
            " Bars are one standard deviation over seeds."
            if any(row.seed_count > 1 for row in self.summary.rows)
            else ""
        )

    def _get_row_number(self, row_name: str) -> int:
        """Return the 1-based number that identifies a row in file names, where `row_name` may be invalid."""
        return [row.name for row in self.summary.rows].index(row_name) + 1

    def _save_figure(
        self, stem: str, figure: Figure | None, title: str, caption: str, suffixes: Sequence[str] = (".png", ".pdf")
    ) -> Iterator[Plot]:
        if figure is None:
            return
        if self.summary.demo:
            options: Any = {"color": style.VERMILION}  # not bold: each font of a PDF is slow to embed
            if figure.get_layout_engine():
                figure.axes[0].set_title(DEMO_LABEL, loc="right", **options)
            else:
                x, y = figure.get_size_inches() - 0.02
                figure.text(x, y, DEMO_LABEL, ha="right", va="top", transform=figure.dpi_scale_trans, **options)
        files = tuple(f"{PLOT_DIRECTORY}/{stem}{suffix}" for suffix in suffixes)
        save_figure(figure, [self.output_directory / file for file in files])
        yield Plot(files, title, caption, is_wide=figure.get_figwidth() > style.FIGURE_WIDTH)
