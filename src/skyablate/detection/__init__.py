"""Assigners, box losses and criteria, which convert a network's raw outputs to boxes and loss terms."""

from skyablate.detection import box_losses
from skyablate.detection.anchor_assigner import AnchorAssigner
from skyablate.detection.cell_assigners import NearestCells, SimOta
from skyablate.detection.criterion import Criterion, QualityCriterion
from skyablate.detection.task_aligned_assigner import TaskAligned
from skyablate.detection.task_aligned_criterion import DualCriterion, TaskAlignedCriterion

__all__ = [
    "AnchorAssigner",
    "Criterion",
    "DualCriterion",
    "NearestCells",
    "QualityCriterion",
    "SimOta",
    "TaskAligned",
    "TaskAlignedCriterion",
    "box_losses",
]
