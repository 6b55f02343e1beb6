import itertools
import json
from importlib.util import find_spec

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rtiod.data.synthetic.signs import KNOWN_SIGNS, paste_sign
from rtiod.models.config import PRESETS
from rtiod.models.deformable_attention import DeformableAttention
from rtiod.models.detector import DetectionModel
from rtiod.models.input_images import InputImages
from rtiod.models.weights import TorchBackend, load_model
from rtiod.versioning import export as exporting
from rtiod.versioning.export import export_version
from rtiod_export.onnx_graph import export_onnx_graph
from rtiod_export.parity import FP32_TOLERANCE, INT8_TOLERANCE, compute_agreement
from rtiod_export.precision.int8 import exclude_layers, measure_ranges
from rtiod_export.precision.int8_input import ByteImages
from rtiod_export.sparse_attention import SparseAttention
from rtiod_runtime.backends import Queries
from rtiod_runtime.backends.factory import open_export
from rtiod_runtime.backends.onnx import OnnxBackend
from rtiod_runtime.backends.selection import resolve_backend_config
from rtiod_runtime.inference.detector import VersionDetector
from rtiod_runtime.inference.postprocess import Postprocessor, RankedDetections
from rtiod_runtime.model_store.directory import STARTER_PATH, ModelDirectory
from rtiod_runtime.model_store.embeddings import BACKGROUND, Embeddings, Origin
from rtiod_runtime.model_store.export_cache import ExportCache
from rtiod_runtime.model_store.manifest import ClassInfo
from rtiod_runtime.model_store.preprocessing import Preprocessing
from rtiod_runtime.model_store.version import Version
from rtiod_runtime.utils.backend_config import BackendConfig
from rtiod_runtime.utils.images import read_image
from support import STORED_MODELS, read_directory_contents, run_cli, run_failing, run_rtiod

needs_openvino = pytest.mark.skipif(not find_spec("openvino"), reason="OpenVINO is a dependency on x86 only")


def test_export_standalone_file_matches_detector_in_fp32_and_int8(model, frames, tmp_path):
    run_rtiod(
        "export", "--format", "onnx", "--model", model, "--precision", "fp32", "--out", tmp_path / "out/signs.onnx"
    )
    onnx.checker.check_model(tmp_path / "out/signs.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "out/signs.onnx", providers=["CPUExecutionProvider"])
    shapes = [(output.name, output.shape) for output in session.get_outputs()]
    assert shapes == [("boxes", [1, 128, 4]), ("scores", [1, 128]), ("labels", [1, 128])]
    detector = VersionDetector(model, precision="fp32")
    image = detector.version.manifest.preprocessing.prepare_input(frames[0].read())
    boxes, scores, labels = session.run(None, {"images": image[None]})
    classes, expected = json.loads(session.get_modelmeta().custom_metadata_map["classes"]), detector(image)
    assert [classes[label] for label in labels[scores > 0.5]] == expected.names != []
    np.testing.assert_allclose(boxes[scores > 0.5], expected.xyxy, atol=0.01)
    int8 = VersionDetector(model, precision="int8", backend="cpu")(image)
    assert sorted(int8.names) == sorted(expected.names)
    np.testing.assert_allclose(np.sort(int8.xyxy, 0), np.sort(expected.xyxy, 0), atol=2)


def test_standalone_graph_includes_gallery_and_branch(tiny):
    version, rng = ModelDirectory(tiny).read_version(2), np.random.default_rng(0)
    model, manifest = load_model(version), version.manifest
    image = manifest.preprocessing.prepare_input(read_image(STORED_MODELS / "frame.png"))
    queries = TorchBackend(model)(image)
    names = rng.choice(["stop", "Fußgänger", BACKGROUND], 20, p=(0.1, 0.3, 0.6))
    memory = Embeddings.from_vectors(queries.embeddings[:20], names, Origin.taught)
    postprocessor = Postprocessor(manifest.classes, manifest.base_classes, gallery=memory)
    graph = export_onnx_graph(model, manifest, BackendConfig("onnx", "fp32"), postprocessor).SerializeToString()
    actual, expected = (
        RankedDetections(*OnnxBackend(graph, outputs=RankedDetections._fields).run(image)),
        postprocessor.rank_detections(*queries),
    )
    assert expected.scores[0] > 2 * queries.scores[:40].max()
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-4)
    assert sorted(actual.labels[actual.scores > 0]) == sorted(expected.labels[expected.scores > 0])


def test_int8_graph_backbone_has_only_integer_operators(model, tmp_path):
    path = run_rtiod("export", "--model", model, "--served").strip()
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    nodes = onnx.load(tmp_path / "optimised.onnx").graph.node
    backbone = {node.op_type for node in nodes if node.name.startswith(("/backbone", "/encoder"))}
    assert {"QLinearConv", "QLinearAdd"} <= backbone
    assert not backbone & {"Conv", "FusedConv", "BatchNormalization", "Relu"}


@pytest.mark.parametrize("backend", ["onnx", pytest.param("openvino", marks=needs_openvino)])
def test_packed_input_both_backbones_match_plain_input(backend, frames, monkeypatch):
    torch.manual_seed(0)
    config, preprocessing = (
        PRESETS["small"].model_copy(update={"general_heads": (1,), "general_size": (256, 192)}),
        Preprocessing(width=512, height=384),
    )
    model, image = DetectionModel(config, preprocessing, 1).eval(), preprocessing.prepare_input(frames[0].read())
    changes = {"preprocessing": preprocessing, "int8_ranges": measure_ranges(model, [image])}

    def compute_first_maps(model, images):
        inputs, general = model.read_input(images), model.general
        backbone, stem = (
            general.backbone,
            model.backbone.stem(model.backbone.tap(model.compute_backbone_input(inputs))),
        )
        resized = (inputs.resize(*size).normalize(general.mean, general.std) for size in (general.size, (160, 128)))
        return stem, *(backbone.stages[0][0](backbone.tap(each)) for each in resized)

    monkeypatch.setattr(DetectionModel, "forward", compute_first_maps)
    manifest, config = (
        Version.read(1, STARTER_PATH).manifest.model_copy(update=changes),
        BackendConfig(backend, "int8"),
    )
    graph = export_onnx_graph(model, manifest, config).SerializeToString()
    outputs = open_export(graph, config, manifest, 1).run(image)
    for actual, expected in zip(outputs, TorchBackend(model)(image), strict=True):
        assert abs(actual - expected)[:, 2:-2, 2:-2].max() < 0.04 * expected.max()
        assert abs(actual - expected).mean() < 0.005 * expected.max()


@given(st.lists(st.tuples(*[st.floats(-0.25, 1.25, width=32)] * 2, *[st.floats(0, 2, width=32)] * 2), min_size=1))
def test_byte_images_patches_match_grid_sample(boxes):
    images = torch.randint(256, (1, 64, 128, 3), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    gathered, sampled = (
        each.crop_rois(torch.tensor([boxes])) for each in (ByteImages(torch.clone, images), InputImages(images))
    )
    torch.testing.assert_close(gathered, sampled, atol=0.05, rtol=0)


@pytest.mark.parametrize("seed", range(3))
@torch.no_grad()
def test_sparse_attention_matches_reference_outside_maps(seed):
    torch.manual_seed(seed)
    attention = DeformableAttention(PRESETS["small"])
    for layer in (attention.sampling_offsets, attention.attention_weights):
        layer.weight.normal_(0, 0.2)
    maps = [torch.randn(1, 64, 12 >> level, 20 >> level) for level in range(3)]
    inputs = torch.randn(1, 30, 128), torch.rand(1, 30, 4), maps
    torch.testing.assert_close(SparseAttention(attention)(*inputs), attention(*inputs), atol=1e-5, rtol=0)


def test_export_version_incorrect_graph_is_not_stored(tiny, monkeypatch):
    export = exporting.export_onnx_graph

    def export_with_swapped_channels(*arguments, **options):
        graph = export(*arguments, **options)
        for tensor in graph.graph.initializer:
            if tensor.dims[1:2] == [3]:
                tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor)[:, ::-1], tensor.name))
        return graph

    monkeypatch.setattr(exporting, "export_onnx_graph", export_with_swapped_channels)
    before, directory = read_directory_contents(tiny), ModelDirectory(tiny)
    with pytest.raises(exporting.ExportMismatchError):
        export_version(directory, directory.read_version(), BackendConfig("onnx-symmetric", "fp32"))
    assert read_directory_contents(tiny) == before


def test_export_version_cpu_fp16_has_half_weights(tiny):
    directory = ModelDirectory(tiny)
    graph = onnx.load(
        export_version(directory, directory.read_version(), BackendConfig("onnx", "fp16"), standalone=True)
    ).graph
    assert onnx.TensorProto.FLOAT16 in {tensor.data_type for tensor in graph.initializer}


def test_open_version_class_change_reuses_backend(tiny):
    directory, frame = ModelDirectory(tiny), read_image(STORED_MODELS / "frame.png")
    export_version(directory, version := directory.read_version(), BackendConfig("onnx", "fp32"))
    kept = version.manifest.classes[-1].model_copy(update={"name": "high water"})
    renamed = directory.add_copy(version.path, version.manifest.model_copy(update={"classes": [kept]}))
    before, after = (VersionDetector(tiny, version=each) for each in (version, renamed))
    assert after.backend is before.backend
    old, new = before.detect_candidates(frame), after.detect_candidates(frame)
    assert set(new.names) == {"high water"}
    assert new.model_id != old.model_id
    assert new.scores[0] == before.postprocessor.compute_class_scores(*before.compute_queries(frame)[1:])[:, -1].max()


def test_export_images_option_verifies_cached_graph(tiny, monkeypatch):
    arguments = ("export", "--model", tiny, "--served")
    run_rtiod(*arguments)
    run = OnnxBackend.run
    monkeypatch.setattr(OnnxBackend, "run", lambda self, image: run(self, 255 - image))
    run_rtiod(*arguments)
    assert "matches only" in run_failing(*arguments, "--images", STORED_MODELS / "frame.png")


def test_export_out_never_overwrites_input_or_model(tiny, video, tmp_path):
    (tmp_path / "link.onnx").hardlink_to(weights := tiny / "versions/0002/weights.safetensors")
    before = read_directory_contents(tmp_path), video.read_bytes()
    for out in (video, weights, tmp_path / "link.onnx"):
        assert out.name in run_failing("export", "--model", tiny, "--images", video, "--out", out)
    assert (read_directory_contents(tmp_path), video.read_bytes()) == before


@pytest.mark.parametrize(("failure_count", "scope"), [(0, None), (1, "the branch"), (2, "this version")])
def test_export_new_network_int8_mismatch_falls_back_with_note(failure_count, scope, tiny, monkeypatch):
    directory, agreements = ModelDirectory(tiny), iter([0.5] * failure_count)
    version = directory.read_version(2)
    model, inputs = load_model(version), [read_image(STORED_MODELS / "frame.png")]
    inputs = list(map(version.manifest.preprocessing.prepare_input, inputs))
    frozen_ranges = exclude_layers(measure_ranges(model, inputs), ["branch"])
    monkeypatch.setattr("rtiod.versioning.verification.compute_agreement", lambda *_: next(agreements, 1))
    manifest = exporting.export_new_network(directory, model, version.manifest, inputs, inputs, frozen_ranges)
    layers = {name.split(".")[0] for name in manifest.int8_ranges}
    assert layers == [{"backbone", "base", "branch"}, {"backbone", "base"}, set()][failure_count]
    assert (
        f"50% of torch's detections, so {scope} runs as FP32" in manifest.precision_note
        if scope
        else not manifest.precision_note
    )
    assert ExportCache(directory, resolve_backend_config(manifest, "cpu")).find(manifest)


def test_served_graph_crowded_frame_detects_every_sign(model):
    rng, frame = np.random.default_rng(0), np.full((768, 1280, 3), (150, 140, 120), np.uint8)
    centers = itertools.product(range(64, 1280, 104), range(48, 768, 84))
    for (x, y), name in zip(centers, itertools.cycle(["stop", "speed limit 50", "keep right"])):
        paste_sign(frame, KNOWN_SIGNS[name], np.array((x, y)), 48, rng)
    assert 100 <= len(VersionDetector(model)(frame)) <= 108


def test_export_general_classes_are_named_as_omitted(tiny):
    directory = ModelDirectory(tiny)
    version = directory.read_version()
    car = ClassInfo(name="car", meaning="car")
    for classes, expected in (([*version.manifest.classes, car], "never detects: car."), ([car], "every class")):
        manifest = version.manifest.model_copy(update={"classes": classes})
        number = directory.add_copy(version.path, manifest).number
        status, _, errors = run_cli("export", "--model", tiny, "--version", number, "--format", "onnx-symmetric")
        assert expected in " ".join(errors.split())
        assert bool(status) == (classes == [car])


def test_compute_agreement_ignores_order_but_not_labels_embeddings_or_nans():
    actual = Queries(np.array([[0, 0, 10, 10], [20, 20, 40, 40.0]]), 0.8 * np.eye(2), np.eye(2))
    assert compute_agreement([actual], [Queries(*(part[::-1] for part in actual))], FP32_TOLERANCE) == 1
    assert compute_agreement([actual], [actual._replace(scores=np.array([[0.8, 0], [0.8, 0]]))], INT8_TOLERANCE) == 0.5
    assert compute_agreement([actual], [actual._replace(embeddings=np.array([[1, 0], [1, 0]]))], INT8_TOLERANCE) == 0.5
    assert compute_agreement([actual], [actual._replace(scores=np.array([[0.8, 0], [0, np.nan]]))], INT8_TOLERANCE) == 0
