import configparser
import copy
import io
import itertools
import math

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from rtiod import Detector
from rtiod.models.config import PRESETS
from rtiod.models.deformable_attention import DeformableAttention
from rtiod_export.deepstream import format_labels
from rtiod_export.plugin.builtin import BUILTIN_OPERATOR, use_builtin_attention
from rtiod_runtime.backends import MAX_QUERIES
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.model_store.manifest import ClassInfo
from support import run_failing, run_rtiod


class MultiscaleDeformableAttnPlugin_TRT(OpRun):
    """The input contract and the arithmetic of TensorRT's plugin, one sample at a time."""

    op_domain = "nvidia"

    def _run(self, values, shapes, starts, locations, weights, plugin_version):
        assert plugin_version == "1"
        assert [part.ndim for part in (values, shapes, starts, locations, weights)] == [4, 2, 1, 6, 5]
        assert shapes.dtype == starts.dtype == np.int32
        assert values.dtype == locations.dtype == weights.dtype
        assert locations.shape == (*weights.shape, 2)
        assert weights.shape[2:4] == (values.shape[2], len(shapes))
        output = np.zeros((*weights.shape[:3], values.shape[3]), values.dtype)
        for sample in np.ndindex(weights.shape):
            image, query, head, level, _ = sample
            height, width = shapes[level]
            x, y = locations[sample] * (width, height) - 0.5
            for row, column in itertools.product(*((math.floor(at), math.floor(at) + 1) for at in (y, x))):
                if 0 <= row < height and 0 <= column < width:
                    coefficient = weights[sample] * (1 - abs(x - column)) * (1 - abs(y - row))
                    output[image, query, head] += (
                        coefficient * values[image, starts[level] + row * width + column, head]
                    )
        return (output,)


@pytest.mark.filterwarnings("ignore")  # the tracer's
def test_builtin_plugin_node_matches_torch():
    torch.manual_seed(0)
    attention = DeformableAttention(PRESETS["r18"]).requires_grad_(False)
    for layer in (attention.sampling_offsets, attention.attention_weights):
        layer.weight.normal_(0, 0.1)
    maps = [torch.randn(2, 256, 12 >> level, 20 >> level) for level in range(3)]
    inputs = torch.randn(2, 5, 256), torch.rand(2, 5, 4), maps
    names = ["queries", "boxes", "fine", "middle", "coarse"]
    use_builtin_attention(parent := torch.nn.Sequential(copy.deepcopy(attention)))
    torch.onnx.export(parent[0], inputs, saved := io.BytesIO(), input_names=names, opset_version=17, dynamo=False)
    model = onnx.load_from_string(saved.getvalue())
    feeds = {name: tensor.numpy() for name, tensor in zip(names, (*inputs[:2], *maps), strict=True)}
    (actual,) = ReferenceEvaluator(model, new_ops=[MultiscaleDeformableAttnPlugin_TRT]).run(None, feeds)
    np.testing.assert_allclose(actual, attention(*inputs), atol=1e-4)


def run_in_stages(model, feeds):
    """Run the graph on ONNX Runtime, with each plugin node's output computed by the reference above."""
    plugins = [copy.deepcopy(node) for node in model.graph.node if node.op_type == BUILTIN_OPERATOR]
    model, feeds = copy.deepcopy(model), dict(feeds)
    for node in plugins:
        model.graph.node.remove(node)
        model.graph.input.append(onnx.helper.make_tensor_value_info(node.output[0], onnx.TensorProto.FLOAT, None))
        model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, node.input))
        feeds[node.output[0]] = np.zeros((1, MAX_QUERIES, PRESETS["small"].memory_width), np.float32)
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    for node in plugins:
        (feeds[node.output[0]],) = MultiscaleDeformableAttnPlugin_TRT._run(None, *session.run(node.input, feeds), "1")
    return session.run(["detections"], feeds)


def test_export_deepstream_directory_matches_detector(model, frames, tmp_path):
    out = tmp_path / "deepstream"
    run_rtiod("export", "--model", model, "--format", "deepstream", "--out", out)
    graph = onnx.load(out / "model.onnx")
    types = {
        each.name: each.type.tensor_type.elem_type for each in onnx.shape_inference.infer_shapes(graph).graph.value_info
    }
    nodes = [node for node in graph.graph.node if node.op_type == BUILTIN_OPERATOR]
    fp32, int32 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT32
    assert {tuple(types[name] for name in node.input) for node in nodes} == {(fp32, int32, int32, fp32, fp32)}

    (config := configparser.ConfigParser()).read(out / "nvinfer.txt")
    names = (out / config["property"]["labelfile-path"]).read_text("utf-8").splitlines()
    assert len(names) == config["property"].getint("num-detected-classes")
    frame, preprocessing = frames[0].read(), ModelDirectory(model).read_version().manifest.preprocessing
    pixels = preprocessing.prepare_input(frame).transpose(2, 0, 1)[None].astype(np.float32)
    ((rows,),) = run_in_stages(graph, {"pixels": pixels})
    rows = rows[[row[4] >= config[f"class-attrs-{row[5]:.0f}"].getfloat("pre-cluster-threshold") for row in rows]]
    expected = Detector(model, precision="fp32")(frame)
    assert sorted(names[int(label)] for label in rows[:, 5]) == sorted(expected.names) != []
    boxes = preprocessing.map_boxes_to_frame(rows[:, :4], *frame.shape[1::-1])
    np.testing.assert_allclose(np.sort(boxes, 0), np.sort(expected.xyxy, 0), atol=3)


def test_format_labels_escapes_separators(tiny):
    classes = [ClassInfo(name="stop; go"), ClassInfo(name="停车")]
    assert (
        format_labels(ModelDirectory(tiny).read_version().manifest.model_copy(update={"classes": classes}))
        == "stop, go\n停车\n"
    )


@pytest.mark.parametrize("name", ["labels.txt", "nvinfer.txt", "model.onnx"])
def test_export_deepstream_foreign_file_is_not_overwritten(name, tiny, tmp_path):
    (tmp_path / name).write_text("mine")
    assert name in run_failing("export", "--model", tiny, "--format", "deepstream", "--out", tmp_path)
    assert (tmp_path / name).read_text() == "mine"
    assert "--out" in run_failing("export", "--model", tiny, "--format", "deepstream")
