import json

import pytest
import torch
from torch import nn

from skyablate.evaluation.layer_summary import summarize_layers
from skyablate.evaluation.profiling import count_flops, count_parameters
from support import build_test_detector


class BranchedModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.unused, self.repeated = nn.Linear(2, 1), nn.Conv2d(4, 4, 1, bias=False)
        self.stages = nn.ModuleList([nn.Conv2d(3, 4, 3, 2, 1)])
        self.matrix = nn.Parameter(torch.ones(4, 5))

    def forward(self, images):
        return self.repeated(input=self.repeated(self.stages[0](images))) @ self.matrix


def test_summarize_layers_matches_a_hand_calculation():
    rows = summarize_layers(BranchedModel(), torch.zeros(1, 3, 8, 8), 1)
    assert [(row["name"], row["output_shapes"], row["parameters"], round(row["gflops"] * 1e9)) for row in rows] == [
        ("stages.0", [[4, 4, 4]], 112, 2 * 27 * 64),
        ("repeated", [[4, 4, 4]], 16, 2 * 2 * 4 * 64),
        ("unused", [], 3, 0),
        ("(other)", [], 20, 2 * 16 * 4 * 5),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("depth", [1, 3])
def test_summarize_layers_accounts_for_the_whole_detector(depth):
    detector, images = build_test_detector("model=lsa_yolo").eval().requires_grad_(False), torch.zeros(1, 3, 64, 64)
    rows = [row for row in summarize_layers(detector, images, depth) if row["name"] != "(other)"]
    assert sum(row["parameters"] for row in rows) == count_parameters(detector)
    assert sum(row["gflops"] for row in rows) == pytest.approx(count_flops(detector, images)["total"] / 1e9)


@pytest.mark.slow
def test_cost_of_a_run_matches_its_result(skyablate, finished_run):
    cost = json.loads(skyablate("cost", finished_run.id, "--store", finished_run.path.parent, "--json").out)
    result = finished_run.read_result()
    assert (cost["parameters"], cost["gflops"]) == (result["parameters"], pytest.approx(result["gflops"]))
    assert cost["layers"][0]["name"] == "backbone.stem"
    assert "its own classes" in skyablate("cost", finished_run.path, "--classes", "3").err
