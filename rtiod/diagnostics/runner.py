"""Runs the GPU checks in a child process, which is replaced after a failure, since CUDA errors are sticky."""

import math
import multiprocessing
import signal
import traceback
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from time import monotonic

import psutil

from rtiod.diagnostics import backend_checks, learning_checks, speed_checks
from rtiod.diagnostics.context import Check, DiagnosticContext, UnavailableError
from rtiod.diagnostics.report import Finding
from rtiod.diagnostics.timing import CheckResult
from rtiod_runtime.utils.backend_config import BackendConfig
from rtiod_runtime.utils.subprocesses import describe_process_failure

_POLL_SECONDS = 0.2
_TENSORRT, _TORCH, _CUDA = (BackendConfig(name, "fp16") for name in ("tensorrt", "torch-cuda", "cuda"))

# In order of importance, since a run can reach its time limit.
CHECKS: dict[str, Check] = {
    "r18 frames": speed_checks.time_preset_frames,
    "tensorrt fp16": partial(backend_checks.check_backend, _TENSORRT),
    "torch-cuda fp16": partial(backend_checks.check_backend, _TORCH),
    "cuda fp16": partial(backend_checks.check_backend, _CUDA),
    "training step": speed_checks.time_training_step,
    "starter, tensorrt": partial(speed_checks.time_starter_frames, _TENSORRT),
    "starter, torch-cuda": partial(speed_checks.time_starter_frames, _TORCH),
    "starter, cuda": partial(speed_checks.time_starter_frames, _CUDA),
    "general, tensorrt": partial(backend_checks.check_general_network, _TENSORRT),
    "general, torch-cuda": partial(backend_checks.check_general_network, _TORCH),
    "general, cuda": partial(backend_checks.check_general_network, _CUDA),
    "kernel": speed_checks.time_kernel,
    "batch, torch-cuda": partial(backend_checks.check_shared_batch, _TORCH),
    "batch, cuda": partial(backend_checks.check_shared_batch, _CUDA),
    "refit": partial(backend_checks.check_refit, _TENSORRT),
    "learn, instant": partial(learning_checks.check_update, "instant"),
    "learn, full": partial(learning_checks.check_update, "full"),
    "tensorrt-plain fp16": partial(backend_checks.check_backend, BackendConfig("tensorrt-plain", "fp16")),
    "tensorrt int8": partial(backend_checks.check_backend, BackendConfig("tensorrt", "int8")),
    "built-in plugin": backend_checks.check_builtin_plugin,
}


def run_checks(
    checks: Mapping[str, Check], context: DiagnosticContext, deadline: float = math.inf
) -> Iterator[Finding]:
    """`deadline` is on the monotonic clock. No check but the last may take more than half of the time left."""
    worker = _Worker(context)
    try:
        for position, (subject, check) in enumerate(checks.items(), 1):
            fraction = 1 if position == len(checks) else 0.5
            finding = worker.run(subject, check, fraction * (deadline - monotonic()))
            if finding.verdict in ("stopped", "FAILED"):
                worker.terminate()
                worker = _Worker(context)
            yield finding
    finally:
        worker.terminate()


class _Worker:
    def __init__(self, context: DiagnosticContext) -> None:
        spawn = multiprocessing.get_context("spawn")
        self._pipe, child_pipe = spawn.Pipe()
        self._process = spawn.Process(target=_serve_checks, args=(context, child_pipe))
        self._process.start()
        child_pipe.close()

    def run(self, subject: str, check: Check, seconds: float) -> Finding:
        start_time, result = monotonic(), CheckResult("")
        try:
            self._pipe.send(check)
            while monotonic() < start_time + seconds or self._pipe.poll():
                if not self._pipe.poll(_POLL_SECONDS):
                    continue
                if isinstance(message := self._pipe.recv(), CheckResult):
                    result = message
                    continue
                verdict, cause = message
                detail = cause or f"{result.detail} ({monotonic() - start_time:.0f} s)"
                return Finding(verdict, subject, detail, result.milliseconds)
        except (EOFError, ConnectionError):
            self._process.join()
            return Finding(
                "FAILED", subject, describe_process_failure(self._process.exitcode or 0, ""), result.milliseconds
            )
        detail = f"unfinished after {monotonic() - start_time:.0f} s; --minutes allows more"
        return Finding("stopped", subject, "; ".join(filter(None, (result.detail, detail))), result.milliseconds)

    def terminate(self) -> None:
        """Kill the process and its descendants: data loaders, compilers and exports."""
        with suppress(psutil.NoSuchProcess):
            for child in psutil.Process(self._process.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    child.kill()
        self._process.kill()
        self._process.join()


def _serve_checks(context: DiagnosticContext, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    with suppress(EOFError):
        while check := pipe.recv():
            try:
                for result in check(context):
                    pipe.send(result)
                pipe.send(("ok", ""))
            except UnavailableError as error:
                pipe.send(("skipped", str(error)))
            except Exception as error:  # each library raises its own types
                traceback.print_exc()
                pipe.send(("FAILED", f"{type(error).__name__}: {error}"))
