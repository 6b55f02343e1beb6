"""Times the attention kernel, a frame and a training step against baselines."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib.util import find_spec
from itertools import islice
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from rtiod.data.mosaic import ObjectPool
from rtiod.data.synthetic.route import generate_route_frames
from rtiod.diagnostics import baselines
from rtiod.diagnostics.context import (
    DiagnosticContext,
    UnavailableError,
    open_unverified_graph,
    require_backend,
    require_package,
)
from rtiod.diagnostics.timing import OWN_NAME, CheckResult, Runner, compare_runners
from rtiod.models.config import PRESETS
from rtiod.models.deformable_attention import LEVELS, sample_and_sum
from rtiod.models.detector import DetectionModel
from rtiod.models.weights import serialize_weights
from rtiod.training.auto_config import create_sampler
from rtiod.training.batches import Batch
from rtiod.training.hardware import Hardware
from rtiod.training.trainer import Trainer
from rtiod.versioning.export import export_version
from rtiod.versioning.publish import get_network_fields
from rtiod_export.onnx_graph import export_onnx_graph
from rtiod_export.plugin.kernel import Layout
from rtiod_export.plugin.torch_attention import compute_attention
from rtiod_runtime.backends import ExportBackend
from rtiod_runtime.backends.factory import open_export
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.inference.detector import VersionDetector, compute_frame_queries, prepare_backend_input
from rtiod_runtime.inference.postprocess import Postprocessor
from rtiod_runtime.model_store.manifest import ClassInfo, Manifest, Provenance
from rtiod_runtime.model_store.preprocessing import Preprocessing
from rtiod_runtime.utils.backend_config import BackendConfig, BackendName
from rtiod_runtime.utils.gpu_device import find_missing_requirement

_KERNEL_GOAL, _FRAME_GOAL, _TRAINING_GOAL = 3, 2, 2
_DETECTION_COUNT = 30
_MAX_BATCH_SIZE, _BYTES_PER_IMAGE = 16, 2 << 30  # of device memory, for rtiod's step and the baseline's together
_FRAME_CONFIGS = {
    "cuda": [BackendConfig("torch-cuda", "fp16"), BackendConfig("cuda", "fp16"), BackendConfig("tensorrt", "fp16")],
    "cpu": [BackendConfig("onnx", "fp32")],
}


def time_kernel(context: DiagnosticContext) -> Iterator[CheckResult]:
    """One decoder layer's softmax, sampling and weighted sum."""
    context.require_torch()
    require_package("cuda", "cuda-bindings")
    torch.manual_seed(0)
    config, sides = PRESETS[context.preset], tuple(context.input_side // 8 >> level for level in range(LEVELS))
    heads, samples, channels = config.decoder_heads, LEVELS * config.points, config.memory_width // config.decoder_heads
    layout = Layout(sides, sides, (config.points,) * LEVELS, heads, channels, config.offset_scale)
    with torch.device(context.device):
        maps = [torch.randn(heads, channels, side, side) for side in sides]
        offsets, logits = torch.randn(config.queries, heads, samples, 2), torch.randn(config.queries, heads, samples)
        boxes = torch.rand(config.queries, 1, 1, 4)
    values = torch.cat([level.flatten(2).flatten(0, 1) for level in maps], 1).T.contiguous()[None]

    def run_kernel(values: Tensor) -> Tensor:
        return compute_attention(values, *(tensor.flatten(1)[None] for tensor in (offsets, logits, boxes)), *layout)

    def run_grid_sample(maps: list[Tensor]) -> Tensor:
        locations = boxes[..., :2] + offsets * (boxes[..., 2:] * (config.offset_scale / config.points))
        by_head = (tensor.transpose(0, 1).to(maps[0].dtype) for tensor in (locations, logits.softmax(-1)))
        return sample_and_sum(maps, *by_head).flatten(0, 1).T

    fp32, fp16 = ((run_kernel(each) - run_grid_sample(maps)).abs().max().item() for each in (values, values.half()))
    note = f"the largest difference from grid_sample is {fp32:.1e} in FP32 and {fp16:.1e} in FP16"
    if not (fp32 < 1e-4 and fp16 < 5e-3):
        raise RtiodError(note)
    calls = {
        OWN_NAME: partial(run_kernel, values.to(context.half_dtype)),
        "grid_sample": partial(run_grid_sample, [level.to(context.half_dtype) for level in maps]),
    }
    factories = {name: partial(_capture_calls, context, call) for name, call in calls.items()}
    note += f"; times are of {context.call_count} calls"
    yield from compare_runners(factories, range(context.call_count), context.rounds, _KERNEL_GOAL, note)


def _capture_calls(context: DiagnosticContext, call: Callable[[], Tensor]) -> Runner:
    """Put `call_count` calls in one CUDA graph, so that Python's overhead favours neither side."""

    def repeat_call() -> None:
        for _ in range(context.call_count):
            call()

    if context.device == "cpu":
        return lambda _: repeat_call()
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        repeat_call()

    def replay(_: object) -> None:
        graph.replay()
        context.synchronize()

    return replay


def time_starter_frames(config: BackendConfig, context: DiagnosticContext) -> Iterator[CheckResult]:
    """From a frame to detections, against YOLO26n on the same backend and at the same input size."""
    require_backend(config)
    directory = context.open_model()
    export_version(directory, version := directory.read_version(), config)
    backend = cast(BackendName, config.backend)
    factories: dict[str, Callable[[], Runner]] = {
        OWN_NAME: partial(VersionDetector, directory.path, precision=config.precision, backend=backend)
    }
    if find_spec("ultralytics"):
        factories["YOLO26n"] = lambda: _open_baseline(baselines.build_yolo26n(), config, version.manifest)
    yield from compare_runners(factories, context.load_frames(), context.rounds, _FRAME_GOAL, f"on {config}")


def time_preset_frames(context: DiagnosticContext) -> Iterator[CheckResult]:
    """From a frame to detections on each backend, against transformers' model, eager and compiled."""
    if not (configs := [config for config in _FRAME_CONFIGS[context.device] if not find_missing_requirement(config)]):
        raise UnavailableError("no GPU backend is installed")
    model, manifest = _build_random_model(context)
    preprocessing, frames = manifest.preprocessing, context.load_frames()
    postprocessor = Postprocessor(manifest.classes, manifest.base_classes, max_detections=model.config.queries)

    def open_runner(config: BackendConfig) -> Runner:
        if config.format.library == "torch":
            backend = open_export(serialize_weights(model), config, manifest)
        else:
            backend = open_unverified_graph(export_onnx_graph(model, manifest, config), config, manifest)
        # Random weights reach no fixed threshold, so this one gives the detection count of a busy street.
        scores = compute_frame_queries(frames[0], backend, preprocessing).scores
        threshold = float(np.sort(scores, None)[-_DETECTION_COUNT])
        return lambda frame: postprocessor.decode_queries(
            compute_frame_queries(frame, backend, preprocessing), min_score=threshold
        )

    first, *others = ((f"{OWN_NAME}, {config}", partial(open_runner, config)) for config in configs)
    factories: dict[str, Callable[[], Runner]] = dict([first])
    if find_spec("transformers"):
        get_baseline = cache(lambda: baselines.WithPostprocessing(baselines.build_transformers_rtdetr(context.preset)))

        def open_in_torch(compiled: bool) -> Runner:
            return baselines.create_torch_runner(
                get_baseline(), preprocessing, context.device, context.half_dtype, compiled
            )

        if context.has_torch:
            factories["transformers, eager"] = partial(open_in_torch, False)
        if context.device == "cuda" and context.has_torch and find_spec("triton"):
            factories["transformers, compiled"] = partial(open_in_torch, True)
        if configs[-1].is_engine:
            factories["transformers, exported"] = lambda: _open_baseline(get_baseline(), configs[-1], manifest)
    factories.update(others)  # last, so that a timeout leaves a comparison
    yield from compare_runners(factories, frames, context.rounds, _FRAME_GOAL, context.preset)


def _open_baseline(module: nn.Module, config: BackendConfig, manifest: Manifest) -> Runner:
    """Run a baseline on rtiod's backend, with the same upload, resize and CUDA graph."""
    preprocessing, outputs = manifest.preprocessing, [baselines.OUTPUT_NAME]
    backend: ExportBackend
    if config.format.library == "torch":
        from rtiod_export.torch_cuda.device_model import TorchModel
        from rtiod_runtime.backends.gpu.graph_backend import CudaGraphBackend

        module = module.to("cuda", torch.float16, memory_format=torch.channels_last)  # type: ignore[call-overload]
        input_shape = (preprocessing.height, preprocessing.width, 3)
        model = TorchModel(baselines.WithUint8Input(module), input_shape, outputs, config.precision)
        backend = CudaGraphBackend(model, preprocessing)
    else:
        graph = baselines.export_baseline(module, preprocessing, half=config.precision == "fp16")
        backend = open_unverified_graph(graph, config, manifest, outputs)
    return lambda frame: backend.run(prepare_backend_input(frame, backend, preprocessing))


def _build_random_model(context: DiagnosticContext) -> tuple[DetectionModel, Manifest]:
    torch.manual_seed(0)
    preprocessing = Preprocessing(width=context.input_side, height=context.input_side, fit="stretch")
    model = DetectionModel(PRESETS[context.preset], preprocessing, baselines.COCO_CLASS_COUNT)
    return model, Manifest(
        classes=[ClassInfo(name=str(index), output=index) for index in range(baselines.COCO_CLASS_COUNT)],
        preprocessing=preprocessing,
        provenance=Provenance(action="import", source="random weights"),
        **get_network_fields(model, b""),
    )


def time_training_step(context: DiagnosticContext) -> Iterator[CheckResult]:
    """On the same batches, each side with its own default recipe."""
    context.require_torch()
    hardware, (model, manifest) = Hardware(torch.device(context.device)), _build_random_model(context)
    free_memory = torch.cuda.mem_get_info()[0] if context.device == "cuda" else 0
    batch_size = min(max(free_memory // _BYTES_PER_IMAGE, 2), _MAX_BATCH_SIZE)
    pool = ObjectPool(list(islice(generate_route_frames(), 0, 32, 4)))
    sampler = create_sampler([pool], model.config, manifest.preprocessing, hardware, flip=False)
    rates = model.get_learning_rates(model.preset.base_learning_rates)
    trainer = Trainer(model, rates, sampler, hardware, 0, batch_size=batch_size)
    batches = [trainer.batches[step].to(hardware.device) for step in range(max(1, context.call_count // 4))]

    def take_step(batch: Batch) -> float:
        return trainer.take_step(batch).item()

    if not torch.tensor(list(map(take_step, batches))).isfinite().any():
        raise RtiodError("no training step had a finite loss and gradient")
    factories: dict[str, Callable[[], Runner]] = {OWN_NAME: lambda: take_step}
    if find_spec("transformers"):
        factories["transformers"] = lambda: baselines.create_transformers_step(
            baselines.build_transformers_rtdetr(context.preset), hardware
        )
    note = f"{context.preset}, a batch of {batch_size}; rtiod freezes the stem and the first stage"
    yield from compare_runners(factories, batches, context.rounds, _TRAINING_GOAL, note)
