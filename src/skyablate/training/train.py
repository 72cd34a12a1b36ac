"""One job from start to result: build, train or resume, validate, measure and store."""

from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from skyablate.builders import build_dataset, build_detector, load_initial_weights
from skyablate.config.instantiate import instantiate_partial
from skyablate.data.datamodule import DetectionDataModule, ValidationDataset
from skyablate.data.detection_files import save_detections
from skyablate.data.image_cache import ResizedImageCache
from skyablate.data.labels import count_repairs
from skyablate.data.preprocessing import Preprocessor
from skyablate.data.transforms import MIN_BOX_SIDE
from skyablate.detection import AnchorAssigner
from skyablate.errors import SkyablateError
from skyablate.evaluation.profiling import measure_cost
from skyablate.models.detector import Detector
from skyablate.models.weights import read_weights, save_weights
from skyablate.runs.job import Job, ProcessPlacement
from skyablate.runs.provenance import record_attempt
from skyablate.runs.result import StoredResult
from skyablate.runs.run_code import store_code
from skyablate.training.anchor_policy import resolve_anchor_policy
from skyablate.training.callbacks import (
    HistoryRow,
    MetricsHistoryCallback,
    ProgressCallback,
    read_history,
    write_history,
)
from skyablate.training.distributed import DistributedContext, init_distributed
from skyablate.training.gpu_lock import GpuLock
from skyablate.training.loggers.run_loggers import open_loggers
from skyablate.training.lr_scheduler import Schedule
from skyablate.training.module import DetectorModule
from skyablate.training.preflight import explain_out_of_memory, require_planned_precision, select_validation_batch
from skyablate.training.progress import build_progress, compute_epoch_length
from skyablate.training.trainer import build_trainer, filter_lightning_messages
from skyablate.utils.device import get_device_name, require_usable_gpu
from skyablate.utils.files import hash_file
from skyablate.utils.progress import Reporter


def train_job(job: Job, placement: ProcessPlacement, reporter: Reporter) -> None:
    """Train, validate and store `job`. Under DDP, every rank calls this."""
    settings, run = job.settings, job.run
    require_usable_gpu(settings.device)
    context = init_distributed(settings, placement)
    reporter = reporter if context.is_global_zero else Reporter()
    job.select_code()
    precision = settings.precision
    require_planned_precision(job, context.device)
    hardware = {"device": get_device_name(context.device), "devices": context.world_size, "precision": precision}
    device_count = f"{context.world_size} x " if context.world_size > 1 else ""
    reporter.report_message(f"Training on {device_count}{context.device} ({hardware['device']}) in {precision}.")
    is_gpu_shared = context.device.type == "cuda" and placement.slot_count > 1
    gpu_lock = GpuLock(Path(placement.lock_directory), context.device) if is_gpu_shared else None

    with open_loggers(job, reporter) if context.is_global_zero else nullcontext() as run_loggers:

        def publish_history(rows: list[HistoryRow]) -> None:
            if run_loggers:
                write_history(rows, run.curves)
                run_loggers.log_history(rows)

        module, datamodule, metadata = _build_modules(job, context, precision, reporter)
        history = MetricsHistoryCallback(reporter, publish_history)
        callbacks = [history, ProgressCallback(reporter), *([gpu_lock] if gpu_lock else [])]
        filter_lightning_messages(reporter)
        trainer = build_trainer(module, context, callbacks, run_loggers.loggers if run_loggers else [], run.checkpoint)
        if context.is_global_zero:
            metadata["provenance"] = record_attempt(run, hardware, store_code(run, settings, job.user_modules))
        if rows := _read_completed_history(job):
            reporter.report_message(f"Scoring {run.weights} again.")
            module.averaged_detector.load_state_dict(read_weights(run.weights).tensors)
            history.rows = rows
        else:
            with explain_out_of_memory(settings, context.device):
                checkpoint_path = run.checkpoint if run.checkpoint.is_file() else None
                trainer.fit(module, datamodule=datamodule, ckpt_path=checkpoint_path)
        if settings.is_debugging:
            return
        if module.validation is None:
            # The run has stopped between two validations, or was resumed after its last epoch.
            trainer.validate(module, datamodule=datamodule, verbose=False)
            history.add_validation(module)
        if run_loggers:
            assert module.validation
            detector, evaluation = module.averaged_detector.to(context.device), module.validation.evaluation
            save_weights(detector, job.train.classes, run.weights)
            save_detections(run.detections, job.scored, evaluation.detections)
            metadata |= _summarize_training(module, datamodule, history.rows, context.device)
            with gpu_lock.acquire_exclusive() if gpu_lock else nullcontext():
                cost = measure_cost(detector, settings, job.scored)
            result = StoredResult(**_describe_job(job), **evaluation.scores, **cost, **metadata).to_dict()
            run.write_result(result)
            run_loggers.log_result(result, evaluation.detections)


def _read_completed_history(job: Job) -> list[HistoryRow]:
    """Return the history of a run that has final weights and no checkpoint, and so needs only to be scored."""
    # Only the checkpoint has the step count of a run with `minutes`.
    if job.run.checkpoint.is_file() or not job.run.weights.is_file() or job.settings.minutes:
        return []
    return read_history(job.run.curves)


def _build_modules(
    job: Job, context: DistributedContext, precision: str, reporter: Reporter
) -> tuple[DetectorModule, DetectionDataModule, dict[str, Any]]:
    """Return the LightningModule, the data module, and what `result.json` records about labels and starting weights."""
    settings = job.settings
    detector = build_detector(settings, len(job.train.classes))
    train_dataset = build_dataset(settings, job.train, detector.stride)
    metadata = _load_weights(detector, job, reporter)
    metadata |= _fit_priors(detector, train_dataset.get_box_sizes(), job, _has_trained_head(job, metadata), reporter)
    epoch_length = compute_epoch_length(settings, len(train_dataset))
    progress = build_progress(settings, epoch_length)
    schedule = Schedule(
        settings.schedule, instantiate_partial("scheduler", settings.scheduler), progress, settings.batch_size
    )
    module = DetectorModule(detector, settings, schedule, job.scored, precision, context.device, reporter)
    context.convert_sync_batchnorm(detector)

    val_batch_size, _ = select_validation_batch(settings, job.scored)
    val_images = ResizedImageCache(job.scored, Preprocessor(settings))
    datamodule = DetectionDataModule(
        train_dataset,
        ValidationDataset(job.scored, val_images, detector.stride, val_batch_size),
        settings.batch_size,
        None if settings.minutes else epoch_length,
        *(context.num_workers, context.rank, context.world_size),
        repeat_first_epoch=bool(settings.trainer.get("overfit_batches")),
    )
    return module, datamodule, metadata


def _load_weights(detector: Detector, job: Job, reporter: Reporter) -> dict[str, Any]:
    settings = job.settings
    if settings.weights is not None and hash_file(Path(settings.weights)) != job.inputs["weights"]:
        raise SkyablateError(f"{settings.weights} changed while this job was queued. Repeat the command.")
    transfer = load_initial_weights(detector, settings, resuming=job.run.checkpoint.is_file())
    if transfer is None:
        return {}
    reporter.report_message(f"Parameters from {settings.weights}: {transfer}.")
    loaded_count, fresh_count = (
        counts.get("backbone", 0) + counts.get("neck", 0) for counts in (transfer.loaded, transfer.fresh)
    )
    return {"transfer": vars(transfer), "loaded_fraction": loaded_count / (loaded_count + fresh_count)}


def _has_trained_head(job: Job, metadata: dict[str, Any]) -> bool:
    """Return whether `weights` filled the whole head, and was trained for the classes of `job`."""
    if job.settings.weights is None or metadata["transfer"]["fresh"].get("head"):
        return False
    return read_weights(Path(job.settings.weights)).classes == job.train.classes


def _fit_priors(
    detector: Detector, box_sizes: torch.Tensor, job: Job, has_trained_head: bool, reporter: Reporter
) -> dict[str, Any]:
    """Fit the assigner's priors to `box_sizes` (N, 2), and report the boxes that training cannot use in full."""
    settings, box_count = job.settings, len(box_sizes)
    metadata: dict[str, Any] = {}
    if isinstance(assigner := detector.assigner, AnchorAssigner):
        policy, initial_anchors = settings.anchors if assigner.refit else "keep", assigner.anchors.clone()
        assigner.fit_policy = resolve_anchor_policy(settings, job.train, has_trained_head)
        is_matchable = assigner.fit(box_sizes)
        is_fitted = assigner.fit_policy == "fit" or not torch.equal(assigner.anchors, initial_anchors)
        metadata["anchors"] = {"policy": policy, "fitted": is_fitted}
        if has_trained_head and not is_fitted:
            metadata["anchors"]["inherited"] = True
    else:
        is_matchable = assigner.fit(box_sizes)
    is_matchable = is_matchable & (box_sizes.amin(dim=1) > MIN_BOX_SIDE)
    if unmatched_count := int((~is_matchable).sum()):
        reporter.report_message(
            f"{unmatched_count:,} of {box_count:,} training boxes are too small, or match no anchor, "
            f"at {settings.input_size_label} unless augmentation rescales them."
            + (" anchors=fit fits the anchors to them." if metadata and not metadata["anchors"]["fitted"] else "")
        )
    if settings.crops and (oversized_count := int((box_sizes.amax(dim=1) > settings.crops.side).sum())):
        reporter.report_message(
            f"{oversized_count:,} of {box_count:,} training boxes are longer than crops.side={settings.crops.side}, "
            "and are seen only in part."
        )
    labels = {"boxes": box_count, "unmatched": unmatched_count, "repairs": count_repairs(job.train)}
    return {**metadata, "training_labels": labels}


def _describe_job(job: Job) -> dict[str, Any]:
    settings = job.settings
    return {
        "id": job.run.id,
        "demo": settings.is_demo,
        "split": settings.split,
        "images": {"train": len(job.train.records), settings.split: len(job.scored.records)},
        "protocol": "coco",
        "classes": list(job.scored.classes),
        "inputs": job.inputs,
        "shared_with_train": asdict(job.overlap),
    }


def _summarize_training(
    module: DetectorModule, datamodule: DetectionDataModule, rows: list[HistoryRow], device: torch.device
) -> dict[str, Any]:
    settings, seconds = module.settings, sum(row["seconds"] for row in rows)
    if settings.minutes:
        sample_count = module.progress.step * settings.batch_size
    else:
        sample_count = len(rows) * datamodule.sampler.epoch_length
    return {
        "train_epochs": len(rows),
        "train_samples": sample_count,
        "train_images_per_s": sample_count / seconds,
        "train_seconds": seconds,
        "data_wait_share": sum(row["data_wait_seconds"] for row in rows) / seconds,
        "train_step": module.fast_step.describe_execution_mode(),
        "peak_gpu_memory_mb": torch.cuda.max_memory_reserved(device) / 1e6 if device.type == "cuda" else None,
    }
