"""`rtiod doctor`. Its checks run here with the CPU as the device, which proves their own code and nothing of CUDA."""

import json
import os
import shutil
import signal
import sys
import time
from dataclasses import replace
from functools import partial

import psutil
import pytest
import torch

from fake_gpu import install_fake_gpu, install_host_kernels
from rtiod import RtiodError
from rtiod.diagnostics import backend_checks, baselines, learning_checks, speed_checks
from rtiod.diagnostics.context import DiagnosticContext, UnavailableError
from rtiod.diagnostics.report import Finding, ReportFile, publish_findings
from rtiod.diagnostics.runner import CHECKS, run_checks
from rtiod.diagnostics.timing import CheckResult, compare_runners
from rtiod.models.config import PRESETS
from rtiod_runtime.backends.onnx import OnnxBackend
from rtiod_runtime.model_store.preprocessing import Preprocessing
from rtiod_runtime.utils.backend_config import BackendConfig
from rtiod_runtime.utils.gpu_device import find_gpu, find_missing_requirement
from support import run_cli, run_failing

without_gpu = pytest.mark.skipif(bool(find_gpu()), reason="this machine has a GPU")


@pytest.fixture
def context(tmp_path):
    return DiagnosticContext(tmp_path, "cpu", input_side=128, call_count=2, rounds=1)


@pytest.fixture
def starter_context(context, exported_starter):
    shutil.copytree(exported_starter, context.work_directory / "starter")
    return context


@pytest.fixture
def device(context, tiny, monkeypatch):
    """A fake GPU, with the tiny model instead of the starter."""
    shutil.copytree(tiny, context.work_directory / "starter")
    monkeypatch.setattr("rtiod.versioning.verification.MIN_CONFIDENT_SCORE", 0)
    return install_fake_gpu(monkeypatch, context.work_directory / "cache")


def test_time_kernel_compares_with_grid_sample(context, monkeypatch):
    install_host_kernels(monkeypatch)
    *_, result = speed_checks.time_kernel(context)
    assert result.milliseconds.keys() == {"rtiod", "grid_sample"}
    assert f"{result.milliseconds['grid_sample'] / result.milliseconds['rtiod']:.2f}× as fast" in result.detail
    monkeypatch.setattr("rtiod_runtime.backends.gpu.kernels.launch_kernel", lambda *_: None)
    with pytest.raises(RtiodError, match="difference from grid_sample"):
        list(speed_checks.time_kernel(context))


def test_check_refit_stale_engine_fails(context, device, monkeypatch):
    config = BackendConfig("tensorrt-plain", "fp32")
    for check in (backend_checks.check_backend, backend_checks.check_refit, backend_checks.check_shared_batch):
        (result,) = check(config, context)
        assert result.milliseconds
    assert len(device.builds) == 1
    monkeypatch.setattr(sys.modules["rtiod_export.tensorrt.refit"], "refit_engine", lambda plan, _: plan)
    with pytest.raises(RtiodError, match="matches only"):
        list(backend_checks.check_refit(config, context))


def test_compare_runners_only_own_failure_fails():
    factories = {"rtiod": lambda: abs, "YOLO26n": lambda: 1 / 0}
    *_, result = compare_runners(factories, [1], 1, 2, "note")
    assert "YOLO26n did not run (division by zero); no baseline" in result.detail
    with pytest.raises(RtiodError, match="rtiod, cuda did not run"):
        list(compare_runners(factories | {"rtiod, cuda": lambda: 1 / 0}, [1], 1, 2, "note"))


@pytest.fixture
def small_networks(monkeypatch):
    """Narrow, shallow networks in place of R18 on both sides."""
    monkeypatch.setitem(PRESETS, "r18", PRESETS["tiny"].model_copy(update={"backbone": PRESETS["small"].backbone}))
    backbone = {"layer_type": "basic", "depths": [1] * 4, "hidden_sizes": [16] * 4, "embedding_size": 16}
    widths = dict.fromkeys(("encoder_hidden_dim", "encoder_ffn_dim", "d_model", "decoder_ffn_dim"), 32)
    settings = {"encoder_in_channels": [16] * 3, "decoder_in_channels": [32] * 3, "decoder_layers": 2, **widths}
    monkeypatch.setitem(baselines.BACKBONE_SETTINGS, "r18", backbone)
    monkeypatch.setitem(baselines.MODEL_SETTINGS, "r18", settings)


def test_time_preset_frames_yields_result_after_each_runner(context, small_networks):
    results = list(speed_checks.time_preset_frames(context))
    assert [len(result.milliseconds) for result in results] == [1, 2]
    assert "× as fast as transformers" in results[-1].detail


def test_export_baseline_fp16_matches_torch(frames):
    class Baseline(torch.nn.Conv2d):
        def forward(self, pixels):
            return super().forward(pixels).flatten(2).transpose(1, 2)

    baseline, preprocessing = Baseline(3, 6, 32, 32), Preprocessing(width=64, height=64)
    image = preprocessing.prepare_input(frames[0].read())
    graph = baselines.export_baseline(baseline, preprocessing, half=True).SerializeToString()
    (actual,) = OnnxBackend(graph, 1, [baselines.OUTPUT_NAME]).run(image)
    expected = baselines.create_torch_runner(baseline, preprocessing, "cpu", torch.float32, compiled=False)(image)[0]
    assert actual == pytest.approx(expected.numpy(), abs=0.01)


def test_time_training_step_times_both_sides(context, small_networks):
    *_, result = speed_checks.time_training_step(context)
    assert result.milliseconds.keys() == {"rtiod", "transformers"}


def test_check_update_instant_detects_new_signs(starter_context):
    (result,) = learning_checks.check_update("instant", replace(starter_context, call_count=4))
    assert "new signs after no training" in result.detail


@without_gpu
def test_checks_without_gpu_are_skipped(context):
    for name, check in CHECKS.items():
        if not name.startswith("learn"):
            with pytest.raises(UnavailableError):
                next(check(replace(context, device="cuda")))


def run_scripted_check(outcome, context):
    (context.work_directory / "pid").write_text(str(os.getpid()))
    yield CheckResult("half done", {"rtiod": 1.5})
    (context.work_directory / outcome).touch()
    if outcome == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if outcome == "hang":
        time.sleep(600)
    if outcome == "skip":
        raise UnavailableError("it needs a library")


def test_run_checks_crash_or_hang_keeps_results_and_continues(tmp_path, monkeypatch):
    def read_clock():
        """Time runs out only once the check hangs."""
        return 1e6 * (tmp_path / "hang").exists()

    monkeypatch.setattr("rtiod.diagnostics.runner.monotonic", read_clock)
    checks = {outcome: partial(run_scripted_check, outcome) for outcome in ("crash", "skip", "finish", "hang")}
    findings = list(run_checks(checks, DiagnosticContext(tmp_path), deadline=1000))
    assert [finding.verdict for finding in findings] == ["FAILED", "skipped", "ok", "stopped"]
    assert "signal 9" in findings[0].detail
    assert findings[-1].detail.startswith("half done; unfinished")
    assert findings[-1].milliseconds == {"rtiod": 1.5}
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


def test_publish_findings_interrupted_leaves_report(tmp_path):
    def generate_findings():
        yield Finding("ok", "kernel", "a | b", {"rtiod": 0.25})
        raise KeyboardInterrupt

    for name in ("gpu.md", "gpu.json"):
        with pytest.raises(KeyboardInterrupt):
            publish_findings(generate_findings(), ReportFile(tmp_path / name))
    assert "| kernel | ok | a \\| b | rtiod 0.25 ms |\n\nThe run was stopped" in (tmp_path / "gpu.md").read_text()
    saved = json.loads((tmp_path / "gpu.json").read_text())
    assert (saved["complete"], saved["findings"][0]["milliseconds"]) == (False, {"rtiod": 0.25})


def test_doctor_report_never_overwrites_foreign_file(tmp_path):
    (notes := tmp_path / "notes.md").write_text("# My notes")
    assert "notes.md" in run_failing("doctor", "--report", notes)
    assert notes.read_text() == "# My notes"


@without_gpu
def test_doctor_without_gpu_names_missing_requirements(tmp_path):
    status, printed, _ = run_cli("doctor", "--gpu", "--report", tmp_path / "gpu.json")
    saved = json.loads((tmp_path / "gpu.json").read_text())
    verdicts = {finding["subject"]: finding["verdict"] for finding in saved["findings"]}
    assert (status, saved["complete"]) == (1, True)
    assert (verdicts["gpu"], verdicts["torch"], verdicts["TensorRT"]) == ("FAILED", "ok", "absent")
    assert "pip install" in printed


@pytest.mark.skipif(not find_gpu(), reason="there is no GPU")
def test_doctor_real_gpu_every_installed_backend_passes(tmp_path):
    status, printed, _ = run_cli("doctor", "--gpu", "--minutes", 60, "--report", tmp_path / "gpu.json")
    findings = json.loads((tmp_path / "gpu.json").read_text())["findings"]
    verdicts = {finding["subject"]: finding["verdict"] for finding in findings}
    configs = [BackendConfig(name, "fp16") for name in ("tensorrt", "torch-cuda", "cuda")]
    installed = [str(config) for config in configs if not find_missing_requirement(config)]
    assert installed, "this machine has a GPU, but no GPU backend"
    assert {verdicts[name] for name in (*installed, "r18 frames")} == {"ok"}, printed
    assert "stopped" not in verdicts.values(), printed
    assert not status, printed
