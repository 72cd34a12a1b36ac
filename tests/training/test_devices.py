"""Choosing and checking devices, sharing GPUs among jobs, and whole commands on a GPU."""

import threading
from types import SimpleNamespace

import pytest
import torch

from processes import wait_until
from skyablate.errors import SkyablateError
from skyablate.inference.backends.torch import TorchBackend
from skyablate.runs.job import GpuMemory
from skyablate.runs.store import list_runs
from skyablate.studies import launcher, runner
from skyablate.studies.launcher import Launcher
from skyablate.training.gpu_lock import GpuLock
from skyablate.utils.device import require_usable_gpu, select_device, select_precision
from skyablate.utils.precision import select_cpu_precision
from skyablate.utils.progress import Reporter
from support import TINY, build_test_detector, compose_settings

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
TINY_ON_GPU = [override for override in TINY if override != "device=cpu"]
GB = 10**9
CUDA_13_ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]


@pytest.mark.parametrize(("flags", "expected"), [("avx2 avx512_bf16", "bf16"), ("avx2 avx512f", "float32")])
def test_select_precision_uses_bf16_on_a_cpu_only_if_it_is_native(monkeypatch, tmp_path, flags, expected):
    (tmp_path / "cpuinfo").write_text(f"flags : {flags}\n")
    monkeypatch.setattr("skyablate.utils.precision.CPU_INFO", tmp_path / "cpuinfo")
    monkeypatch.setattr("skyablate.utils.device.select_cpu_precision", select_cpu_precision.__wrapped__)
    assert select_precision("auto", CPU) == expected


@pytest.mark.parametrize(("capability", "expected"), [((6, 1), "float32"), ((7, 5), "fp16"), ((8, 0), "bf16")])
def test_choose_precision_uses_fp16_on_a_gpu_without_bf16(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert select_precision("auto", CUDA) == expected


@pytest.mark.parametrize(
    ("capability", "is_usable"), [((7, 0), False), ((7, 5), True), ((8, 9), True), ((13, 0), True)]
)
def test_choose_device_rejects_a_gpu_that_torch_has_no_kernels_for(monkeypatch, capability, is_usable):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: CUDA_13_ARCHITECTURES)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla V100")
    if is_usable:
        assert select_device("cuda") == CUDA
    else:
        with pytest.raises(SkyablateError, match=r"no kernels for the Tesla V100 .* 7\.0.*cu126"):
            select_device("cuda")


@pytest.fixture
def old_driver(tmp_path, monkeypatch):
    """An `nvidia-smi` that lists a GPU, on a machine where torch finds none."""
    if torch.cuda.is_available():
        pytest.skip("this machine has a usable GPU")
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'NVIDIA A10, 470.82.01'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(("cuda_version", "remedy"), [("13.0", "needs driver 580, and 470.82.01"), (None, "CPU build")])
def test_require_usable_gpu_names_the_remedy(old_driver, monkeypatch, cuda_version, remedy):
    monkeypatch.setattr(torch.version, "cuda", cuda_version)
    with pytest.raises(SkyablateError, match=remedy):
        require_usable_gpu("auto")


def test_require_usable_gpu_raises_for_pci_device_without_driver(monkeypatch, tmp_path):
    (tmp_path / "0000:01:00.0").mkdir()
    (tmp_path / "0000:01:00.0/vendor").write_text("0x10de\n")
    (tmp_path / "0000:01:00.0/class").write_text("0x030200\n")
    monkeypatch.setattr("skyablate.utils.device.PCI_DEVICES", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(SkyablateError, match="No NVIDIA driver responds"):
        require_usable_gpu("auto")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    require_usable_gpu("auto")


@pytest.mark.slow
def test_train_stops_on_an_unusable_gpu_unless_the_cpu_is_requested(skyablate, old_driver, tmp_path):
    stopped = skyablate("train", *TINY_ON_GPU, f"store={tmp_path / 'runs'}")
    assert (stopped.status, "NVIDIA A10" in stopped.err, "device=cpu" in stopped.err) == (2, True, True)
    assert not (tmp_path / "runs").exists()
    trained = skyablate("train", *TINY, "epochs=1", "precision=float32", "logger=none", f"store={tmp_path / 'runs'}")
    assert trained.status == 0
    assert "Training on cpu (" in trained.err
    assert ") in float32." in trained.err


@pytest.mark.slow
def test_preflight_names_a_row_that_exceeds_the_host_memory(skyablate, tmp_path):
    result = skyablate("train", "-m", *TINY, "batch_size=4,10000000", f"store={tmp_path}")
    assert result.status == 2
    assert "batch_size=10000000: batch_size=10000000 at 96 px needs at least" in result.err
    assert list_runs(tmp_path) == []


def make_jobs(count, *overrides):
    train = SimpleNamespace(records=())
    return [SimpleNamespace(settings=compose_settings(*overrides), inputs={"train": ""}, train=train)] * count


@pytest.fixture
def large_host(monkeypatch):
    host = SimpleNamespace(cores=64, available=500 * GB)
    monkeypatch.setattr(launcher, "count_usable_cores", lambda: host.cores)
    monkeypatch.setattr(launcher.psutil, "virtual_memory", lambda: host)
    return host


@pytest.mark.parametrize(
    ("free_gigabytes", "job_count", "overrides", "host", "expected"),
    [
        ([20], 9, (), {}, [0, 0, 0]),  # a job takes 4 x 1.25 + 1 = 6 GB
        ([20], 2, (), {}, [0, 0]),
        ([20, 3, 13], 9, (), {}, [0, 2, 0, 2, 0]),
        ([3, 5], 9, (), {}, [1]),
        ([80], 9, (), {"cores": 8}, [0, 0]),
        ([80], 9, (), {"cores": 2}, [0]),
        ([80, 80, 80, 80], 9, (), {"cores": 8}, [0, 1, 2, 3]),
        ([80], 9, (), {"available": 9 * GB}, [0, 0]),
        ([80, 80], 9, ("minutes=5",), {}, [0, 1]),
        ([80] * 5, 9, ("devices=2",), {}, [0, 2]),
    ],
)
def test_plan_gpu_slots_is_limited_by_memory_cores_and_jobs(
    large_host, free_gigabytes, job_count, overrides, host, expected
):
    vars(large_host).update(host)
    memory = GpuMemory(4 * GB, {index: size * GB for index, size in enumerate(free_gigabytes)})
    assert launcher.plan_gpu_slots(make_jobs(job_count, *overrides), memory) == expected


@pytest.mark.parametrize(
    ("launcher_overrides", "expected"),
    [
        ([], ("joblib", 3)),
        (["hydra/launcher=joblib"], ("joblib", 3)),
        (["hydra/launcher=joblib", "hydra.launcher.n_jobs=5"], ("joblib", 5)),
        (["hydra/launcher=basic"], ("basic", 1)),
    ],
)
def test_preflight_jobs_sets_slot_count_unless_overridden(large_host, monkeypatch, launcher_overrides, expected):
    monkeypatch.setattr(runner, "call_isolated", lambda *_, **__: GpuMemory(4 * GB, {0: 20 * GB}))
    launcher = runner.preflight_jobs(make_jobs(9), Launcher.from_overrides(launcher_overrides), Reporter())
    assert (launcher.name, launcher.slot_count) == expected


@pytest.mark.parametrize(
    ("job_overrides", "launcher_overrides", "expected"),
    [
        ((), [], ["hydra.launcher.gpus_per_node=1"]),
        (("devices=2",), [], ["hydra.launcher.gpus_per_node=2"]),
        (("device=cpu",), [], []),
        ((), ["hydra.launcher.gres=gpu:a100:1"], ["hydra.launcher.gres=gpu:a100:1"]),
    ],
)
def test_preflight_jobs_requests_slurm_gpus_unless_device_is_cpu(
    monkeypatch, job_overrides, launcher_overrides, expected
):
    monkeypatch.setattr(runner, "call_isolated", lambda *_, **__: None)
    monkeypatch.setattr(runner.shutil, "which", lambda name: name)
    launcher = Launcher.from_overrides(["hydra/launcher=submitit_slurm", *launcher_overrides])
    overrides = runner.preflight_jobs(make_jobs(2, *job_overrides), launcher, Reporter()).overrides
    assert [override for override in overrides if "gpu" in override] == expected


def test_gpu_lock_pauses_a_training_job_while_another_measures(tmp_path):
    training_lock, measuring_lock = GpuLock(tmp_path, CUDA), GpuLock(tmp_path, CUDA)
    module, is_stopped, counts = SimpleNamespace(losses=SimpleNamespace(new_rows=[{}])), threading.Event(), [0]

    def run_training():
        while not is_stopped.wait(0.001):
            counts[0] += 1
            training_lock.on_train_batch_end(None, module)

    thread = threading.Thread(target=run_training, daemon=True)
    thread.start()
    with measuring_lock.acquire_exclusive():
        paused_count = counts[0]
        is_stopped.wait(0.1)
        assert counts[0] == paused_count
    wait_until(lambda: counts[0] > paused_count + 1, seconds=10)
    is_stopped.set()
    thread.join()


@pytest.mark.cuda
def test_predictor_computes_float32_without_tf32():
    torch.backends.cudnn.allow_tf32 = True
    predictor = TorchBackend(build_test_detector("budget=paper").to(CUDA), compose_settings().scoring)
    layer, x = predictor.network.backbone.p4.down.conv, torch.randn(2, 128, 40, 40, device=CUDA)
    actual, expected = layer(x), layer.double()(x.double())
    assert (actual - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.cuda
@pytest.mark.slow
def test_sweep_shares_the_gpu_and_learns_in_every_precision(skyablate, tmp_path):
    result = skyablate("train", "-m", "precision=bf16,fp16,float32", "data.scenes.val=16", f"store={tmp_path}")
    assert result.status == 0, result.err
    assert result.err.count("Training on cuda:") == 3
    for run in list_runs(tmp_path):
        assert run.read_result()["train_step"]["mode"] == "cuda_graph", run.log.read_text()
        assert run.read_result()["map50"] > 0.4


@pytest.mark.cuda
@pytest.mark.slow
def test_preflight_names_a_row_that_exceeds_the_gpu_memory(skyablate, tmp_path):
    result = skyablate("train", "-m", *TINY_ON_GPU, "batch_size=4,100000000", f"store={tmp_path}")
    assert (result.status, list_runs(tmp_path)) == (2, [])
    assert "batch_size=100000000 at 96 px does not fit" in result.err
