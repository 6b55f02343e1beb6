"""What can be shown about the GPU graphs without a GPU: static shapes, no host work, and equal detections."""

import itertools
from collections import Counter
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from fake_gpu import install_fake_gpu, install_host_kernels
from rtiod.data.synthetic.signs import KNOWN_SIGNS, paste_sign
from rtiod.models.config import PRESETS
from rtiod.models.detector import DetectionModel
from rtiod.models.weights import TorchBackend, load_model
from rtiod_export.compact import CompactModel
from rtiod_export.onnx_graph import export_onnx_graph
from rtiod_export.parity import FP16_TOLERANCE, FP32_TOLERANCE, compute_agreement
from rtiod_export.torch_cuda.onnx_module import OnnxModule
from rtiod_runtime.backends import Queries
from rtiod_runtime.backends.factory import open_export
from rtiod_runtime.backends.gpu.comparison import verify_against_cpu
from rtiod_runtime.backends.onnx import fold_constants
from rtiod_runtime.backends.tiered import COMPACT_OUTPUTS, TieredBackend
from rtiod_runtime.inference.general_network import GENERAL_DIRECTORY
from rtiod_runtime.model_store.directory import STARTER_PATH
from rtiod_runtime.model_store.preprocessing import Preprocessing
from rtiod_runtime.model_store.version import Version
from rtiod_runtime.utils.backend_config import BackendConfig

pytest.importorskip("cuda.bindings")
from rtiod_export.torch_cuda.device_model import prepare_model, run_model, trace_model

PREPROCESSING = Preprocessing(width=512, height=384)
STARTER = Version.read(1, STARTER_PATH)
MANIFEST = STARTER.manifest.model_copy(update={"preprocessing": PREPROCESSING})
# Operators for which ONNX Runtime has a CUDA kernel at opset 17 that needs no result on the host.
CUDA_OPERATORS = """
    Abs Add And AveragePool Cast Clip Concat Conv Div Equal Erf Exp Expand Flatten Gather GatherElements Gemm Greater
    GridSample Identity IsNaN LayerNormalization Less Log MatMul Max MaxPool Min Mul Neg Not Or Pad Pow Reciprocal
    ReduceL2 ReduceMax ReduceMean ReduceSum Relu Reshape Resize Sigmoid Slice Softmax Split Sqrt Squeeze Sub Tanh TopK
    Transpose Unsqueeze Where
"""


def build_model(name):
    torch.manual_seed(0)
    return load_model(STARTER) if name == "starter" else DetectionModel(PRESETS[name], PREPROCESSING, 80).eval()


def render_signs(count):
    rng, frame = np.random.default_rng(0), np.full((384, 512, 3), (150, 140, 120), np.uint8)
    for center in itertools.islice(itertools.product(range(32, 512, 56), range(32, 384, 60)), count):
        paste_sign(frame, KNOWN_SIGNS["stop"], np.array(center), 36, rng)
    return frame


def optimize_graph(graph, path):
    """Return `graph` after ONNX Runtime's provider-independent optimisations, with inferred shapes."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath, options.log_severity_level = str(path), 3
    onnxruntime.InferenceSession(graph.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return onnx.shape_inference.infer_shapes(onnx.load(path)).graph


@pytest.mark.parametrize("name", ["starter", "r18", "general"])
def test_cuda_graph_has_no_cpu_node_and_no_dynamic_shape(name, tmp_path):
    if name == "general":
        exported = onnx.load(GENERAL_DIRECTORY / "512x288.onnx")
    else:
        config = BackendConfig("cuda", "fp32")
        exported = export_onnx_graph(build_model(name), MANIFEST, config, compact=name == "starter")
    graph = optimize_graph(exported, tmp_path / "optimized.onnx")
    assert [node.op_type for node in graph.node if node.op_type not in CUDA_OPERATORS.split()] == []
    shapes = [[dim.dim_value for dim in value.type.tensor_type.shape.dim] for value in graph.value_info]
    assert len(shapes) > 300
    assert [shape for shape in shapes if not all(shape)] == []
    assert [shape for shape in shapes if shape[-2:] == [1024, 1024]] == []


@pytest.mark.parametrize(("name", "layer_count"), [("starter", 2), ("r18", 3)])
def test_torch_graph_has_no_synchronisation_and_no_host_copy(name, layer_count, monkeypatch):
    """Meta tensors have no values, and cannot be combined with tensors on the host."""
    model = prepare_model(build_model(name), "fp32").to("meta")
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: torch.no_grad())  # it does not know the meta device
    images = torch.zeros(2, 384, 512, 3, dtype=torch.uint8, device="meta")
    graph = trace_model(CompactModel(model) if name == "starter" else model, "fp32", images).graph
    operators = Counter(str(node.target) for node in graph.nodes if node.op == "call_function")
    assert operators["rtiod.deformable_attention.default"] == layer_count
    assert not operators.keys() & {"aten._local_scalar_dense.default", "aten.lift_fresh_copy.default"}
    assert not [node for node in graph.nodes if node.kwargs.get("device", images.device) != images.device]


def test_torch_graph_fp16_matches_reference_on_another_frame(monkeypatch):
    install_host_kernels(monkeypatch)
    model, frame = build_model("starter"), render_signs(3)[:192, :128].copy()
    images = torch.from_numpy(frame)[None]
    graph = trace_model(CompactModel(prepare_model(model, "fp16")), "fp16", torch.zeros_like(images))
    *outputs, overflow = (output[0].numpy() for output in graph(images))
    expected = TorchBackend(model)(frame)
    assert expected.scores.max() > 0.5
    assert not overflow.any()
    assert compute_agreement([expected], [Queries(*outputs)], FP16_TOLERANCE) > 0.95


def test_onnx_module_general_network_matches_onnxruntime():
    path, names = GENERAL_DIRECTORY / "512x288.onnx", ["boxes", "embeddings"]
    module = OnnxModule(onnx.load_from_string(fold_constants(path)).graph, names, half=False)

    def run(image):
        return [output[0].numpy() for output in run_model(module, "fp32", torch.from_numpy(image)[None])]

    verify_against_cpu(SimpleNamespace(run=run), path, names)


def test_tiered_backend_runs_full_graph_only_for_crowded_frame(monkeypatch, tmp_path):
    install_fake_gpu(monkeypatch, tmp_path)
    model, config, full_calls = build_model("starter"), BackendConfig("cuda", "fp32"), []
    graph = export_onnx_graph(model, MANIFEST, config, compact=True).SerializeToString()
    reference = TorchBackend(model)

    def run_full(image):
        full_calls.append(image)
        return reference(image)

    backend = TieredBackend(open_export(graph, config, MANIFEST, outputs=COMPACT_OUTPUTS), run_full)
    for sign_count, expected_calls in ((1, 0), (12, 0), (45, 1)):
        queries = backend(frame := render_signs(sign_count))
        assert len(full_calls) == expected_calls
        assert np.count_nonzero(queries.scores.max(1) > 0.3) >= sign_count
        assert compute_agreement([reference(frame)], [queries], FP32_TOLERANCE) > 0.999
