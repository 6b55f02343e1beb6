import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from fake_gpu import TOTAL_MEMORY, install_fake_gpu
from rtiod import RtiodError
from rtiod.models.config import PRESETS
from rtiod.models.detector import DetectionModel
from rtiod.models.weights import load_model
from rtiod.versioning.export import export_version
from rtiod.versioning.publish import VersionDraft, publish
from rtiod_export.onnx_graph import export_onnx_graph
from rtiod_export.plugin.kernel import OPERATOR
from rtiod_export.precision.int8 import find_quantization_points
from rtiod_runtime.backends.onnx import fold_constants
from rtiod_runtime.inference.detector import VersionDetector
from rtiod_runtime.inference.general_network import GENERAL_DIRECTORY
from rtiod_runtime.inference.postprocess import Postprocessor
from rtiod_runtime.model_store.directory import STARTER_PATH, ModelDirectory
from rtiod_runtime.model_store.embeddings import BACKGROUND, Embeddings, Origin
from rtiod_runtime.model_store.export_cache import ExportCache
from rtiod_runtime.model_store.manifest import ClassInfo
from rtiod_runtime.model_store.preprocessing import Preprocessing
from rtiod_runtime.model_store.version import Version
from rtiod_runtime.utils.backend_config import BackendConfig
from rtiod_runtime.utils.images import read_image
from support import STORED_MODELS, run_failing, run_rtiod

PLAIN = BackendConfig("tensorrt-plain", "fp16")
FP32_ENGINE = BackendConfig("tensorrt-plain", "fp32")


def run_with_nvidia_library(package, *arguments):
    if not find_spec(f"{package}_libs"):
        pytest.skip(f"{package} has no wheel for this platform")
    script = Path(__file__).with_name("nvidia_checks.py")
    result = subprocess.run([sys.executable, script, package, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def build_model_and_manifest(name):
    starter = Version.read(1, STARTER_PATH)
    if name == "starter":
        return load_model(starter), starter.manifest
    model = DetectionModel(PRESETS[name], preprocessing := Preprocessing(width=320, height=256), 80)
    ranges = dict.fromkeys(find_quantization_points(model), (-4.0, 4.0))
    return model, starter.manifest.model_copy(update={"preprocessing": preprocessing, "int8_ranges": ranges})


def test_plugin_real_tensorrt_registers_and_calls_it():
    run_with_nvidia_library("tensorrt_lean", "check_plugin")


def build_starter_with_branches():
    starter, manifest = build_model_and_manifest("starter")
    config = starter.config.model_copy(update={"general_heads": (3,), "general_size": (160, 128)})
    model = DetectionModel(config, preprocessing := Preprocessing(width=320, height=256), manifest.base_classes)
    model.load_state_dict(starter.state_dict(), strict=False)
    model.add_branch(2)
    ranges = dict.fromkeys(find_quantization_points(model), (-4.0, 4.0))
    taught = [ClassInfo(name=f"taught {output}", taught=True, output=output) for output in range(5)]
    changes = {"preprocessing": preprocessing, "int8_ranges": ranges, "classes": manifest.classes + taught}
    return model, manifest.model_copy(update=changes)


def assert_builds(graphs, directory):
    for number, graph in enumerate(graphs):
        assert 17 <= graph.opset_import[0].version <= 19
        assert "LayerNormalization" not in {node.op_type for node in graph.graph.node}
        onnx.save(graph, directory / f"{number}.onnx")
    run_with_nvidia_library("tensorrt_rtx", "check_builds", *directory.glob("*.onnx"))


def test_build_engine_r18_builds_on_tensorrt_rtx(tmp_path):
    model, manifest = build_model_and_manifest("r18")
    assert_builds([export_onnx_graph(model, manifest, PLAIN)], tmp_path)


def test_build_engine_starter_variants_build_on_tensorrt_rtx(tmp_path):
    model, manifest = build_starter_with_branches()
    memory = Embeddings.from_vectors(np.eye(128)[:9], [BACKGROUND] * 6 + ["stop"] * 3, Origin.taught)
    postprocessor = Postprocessor(manifest.classes[:-5], manifest.base_classes, gallery=memory)
    served = export_onnx_graph(model, manifest, BackendConfig("tensorrt-plain", "int8"), compact=True)
    model.general = model.branch = None  # the served graph covers them
    assert_builds((served, export_onnx_graph(model, manifest, PLAIN, postprocessor)), tmp_path)


def test_build_engine_general_network_builds_on_tensorrt_rtx(tmp_path):
    (path := tmp_path / "general.onnx").write_bytes(fold_constants(GENERAL_DIRECTORY / "512x288.onnx"))
    run_with_nvidia_library("tensorrt_rtx", "check_builds", path)


def test_plugin_node_has_fp16_values_and_fp32_coordinates():
    graph = export_onnx_graph(*build_model_and_manifest("r18"), BackendConfig("tensorrt", "fp16"))
    nodes = [node for node in graph.graph.node if node.op_type == OPERATOR]
    assert len(nodes) == 3
    assert "GridSample" not in {node.op_type for node in graph.graph.node}
    attributes = {each.name: onnx.helper.get_attribute_value(each) for each in nodes[0].attribute}
    assert attributes == {
        "heights": [32, 16, 8],
        "widths": [40, 20, 10],
        "points": [4] * 3,
        "heads": 8,
        "channels": 32,
        "offset_scale": 0.5,
    }
    types = {
        each.name: each.type.tensor_type.elem_type for each in onnx.shape_inference.infer_shapes(graph).graph.value_info
    }
    assert [types[name] for name in nodes[0].input] == [onnx.TensorProto.FLOAT16] + [onnx.TensorProto.FLOAT] * 3
    fp16_names = {tensor.name for tensor in graph.graph.initializer if tensor.data_type == onnx.TensorProto.FLOAT16}
    assert "backbone.stem.0.conv.weight" in fp16_names
    assert not [
        name for name in fp16_names if any(part in name for part in ("norm", "box_head", "class_head", "offsets"))
    ]


def test_export_onnx_symmetric_has_zero_points_of_zero(model):
    graph = onnx.load(run_rtiod("export", "--model", model, "--format", "onnx-symmetric").strip()).graph
    zeros = [onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer if tensor.name.endswith("zeros")]
    assert zeros
    assert all(array.dtype == np.int8 and not array.any() for array in zeros)


@pytest.fixture
def device(monkeypatch, tmp_path):
    """A fake GPU on which the tiny model, which detects nothing, can be verified. Only the served variant is built."""
    monkeypatch.setattr("rtiod.versioning.verification.MIN_CONFIDENT_SCORE", 0)
    for module in ("rtiod.versioning.export", "rtiod_runtime.backends.factory"):
        monkeypatch.setattr(f"{module}.has_compact_variant", lambda *_: False)
    return install_fake_gpu(monkeypatch, tmp_path / "cache")


def erase_biases(graph):
    for tensor in graph.graph.initializer:
        if tensor.name.endswith(".bias"):
            tensor.raw_data = bytes(len(tensor.raw_data))


def test_engine_built_with_workspace_limit_loads_only_for_its_user(tiny, device, tmp_path, monkeypatch):
    directory = ModelDirectory(tiny)
    export_version(directory, version := directory.read_version(), FP32_ENGINE)
    assert [(build.flags, build.limits) for build in device.builds] == [({"REFIT"}, {"WORKSPACE": TOTAL_MEMORY // 8})]
    assert ExportCache(directory, FP32_ENGINE).find(version.manifest)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "another user"))
    assert ExportCache(directory, FP32_ENGINE).find(version.manifest) is None


def test_engine_incorrect_is_never_stored(tiny, device):
    device.corrupt_engine, directory = lambda graph, _: erase_biases(graph), ModelDirectory(tiny)
    with pytest.raises(RtiodError, match="matches only"):
        export_version(directory, directory.read_version(), FP32_ENGINE)
    assert not list(directory.cache_path.glob("*.engine"))


def test_engine_incorrect_only_when_refittable_is_rebuilt_without_refit(tiny, device):
    device.corrupt_engine = lambda graph, refittable: erase_biases(graph) if refittable else None
    directory = ModelDirectory(tiny)
    assert export_version(directory, directory.read_version(), FP32_ENGINE).suffix == ".engine"
    assert [build.flags for build in device.builds] == [{"REFIT"}, set()]


@pytest.mark.parametrize(("fixed_weights", "build_count"), [(set(), 1), ({"backbone.stem.0.conv.weight"}, 2)])
def test_engine_new_weights_are_refitted_or_else_rebuilt(fixed_weights, build_count, tiny, device):
    directory, frame = ModelDirectory(tiny), read_image(STORED_MODELS / "frame.png")
    version, device.fixed_weights = directory.read_version(2), fixed_weights
    engine_path, manifest = export_version(directory, version, FP32_ENGINE), version.manifest
    renamed = [info.model_copy(update={"name": f"new {info.name}"}) for info in manifest.classes[1:]]
    assert ExportCache(directory, FP32_ENGINE).find(manifest.model_copy(update={"classes": renamed})) == engine_path

    model = load_model(version)
    torch.manual_seed(0)
    model.add_branch(4).decoder.layers[-1].class_head.bias.data[3] = 0
    classes = [*manifest.classes, ClassInfo(name="fog", taught=True, output=3)]
    with directory.lock_for_writing():
        update = publish(directory, VersionDraft(model.eval(), classes, manifest.preprocessing, "learn", "fog.json"))
    export_version(directory, update, FP32_ENGINE)
    assert len(device.builds) == build_count
    actual, expected = (
        VersionDetector(tiny, version=update, backend=backend, precision="fp32").detect_candidates(frame)
        for backend in ("tensorrt-plain", "onnx")
    )
    assert actual.names[0] == "fog"
    np.testing.assert_allclose(actual.scores[:10], expected.scores[:10], atol=0.01)


def test_engine_frames_without_detections_cannot_verify(tiny, monkeypatch, tmp_path):
    install_fake_gpu(monkeypatch, tmp_path / "cache")
    assert "--images" in run_failing("export", "--model", tiny, "--version", 1, "--format", "tensorrt")
