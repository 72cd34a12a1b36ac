import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta

import numpy as np
import pytest
import torch

from scoring_cases import generate_dense_split
from skyablate.metrics.detection_metric import DetectionMetric
from skyablate.metrics.scoring import score

SPLIT, DETECTIONS = generate_dense_split(3)


def make_updated_metric(indices, **options):
    metric = DetectionMetric(SPLIT, **options)
    for index in indices:
        metric.update(index, DETECTIONS[index])
    return metric


def assert_all_detections(gathered):
    np.testing.assert_equal(list(map(vars, gathered)), list(map(vars, DETECTIONS)))


def test_detection_metric_is_invariant_to_order_and_repeats():
    metric = make_updated_metric([3, 1, 0, 1, 2, 3], max_detections=7)
    assert metric.compute() == score(SPLIT, DETECTIONS, max_detections=7)
    assert_all_detections(metric.gather_detections())


def test_detection_metric_keeps_float64_when_parent_is_cast():
    metric = make_updated_metric(range(4))
    torch.nn.ModuleList([metric]).to(torch.bfloat16)
    assert_all_detections(metric.gather_detections())


def test_detection_metric_rejects_partial_pass_after_reset():
    metric = make_updated_metric(range(4))
    metric.reset()
    metric.update(0, DETECTIONS[0])
    with pytest.raises(RuntimeError, match="1 of 4 images"):
        metric.compute()


def run_rank(rank, rendezvous):
    torch.distributed.init_process_group(
        "gloo", init_method=rendezvous, rank=rank, world_size=2, timeout=timedelta(seconds=120)
    )
    try:
        padded, unbalanced = (
            make_updated_metric([[0, 2, 3], [1, 3, 0]][rank]),
            make_updated_metric([range(4), []][rank]),
        )
        return padded.compute(), unbalanced.gather_detections()
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_detection_metric_gathers_each_image_once_from_uneven_ranks(tmp_path, monkeypatch, pytestconfig):
    # ONNX Runtime's quantizer adds a directory to sys.path whose `metrics.py` would shadow this package.
    monkeypatch.setattr(sys, "path", [directory for directory in sys.path if "onnxruntime" not in directory])
    monkeypatch.syspath_prepend(pytestconfig.rootpath)  # rank 1 imports this module by name
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    rendezvous = (tmp_path / "rendezvous").as_uri()
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        other_rank = pool.submit(run_rank, 1, rendezvous)
        for scores, detections in (run_rank(0, rendezvous), other_rank.result()):
            assert scores == score(SPLIT, DETECTIONS)
            assert_all_detections(detections)
