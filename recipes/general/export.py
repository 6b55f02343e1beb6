"""Writes the packaged graphs, and COCO's classifiers, from a checkpoint.

python -m recipes.general.export recipes/general/teacher.safetensors TRAIN2017
"""

import io
import warnings
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
import onnx
import torch
import typer
from onnx import numpy_helper
from safetensors.torch import load_file, save
from torch import Tensor

from recipes.general.decoder import DecodedTeacher, ResidualDecoder
from recipes.general.quantization import quantize_convolutions
from recipes.general.teacher import TeacherNetwork
from rtiod.models.general_network import GeneralGraph, GeneralNetwork
from rtiod.models.layers import ConvNorm
from rtiod_runtime.inference.general_network import GENERAL_DIRECTORY, INPUT_SIZES

WEIGHTS_FILE = "weights.bin"
MIN_EXTERNAL_VALUE_COUNT = 32
STORED_TYPES = {onnx.TensorProto.FLOAT: np.float16, onnx.TensorProto.BOOL: np.uint8}
CALIBRATION_IMAGE_COUNT, CALIBRATION_SIZE = 24, (384, 384)


def load_network(checkpoint: Path, input_size: tuple[int, int]) -> GeneralNetwork | DecodedTeacher:
    """Return the checkpoint's network with its norms fused. A teacher takes the decoder beside it, if any."""
    tensors = load_file(checkpoint)
    if "classifier.weight" in tensors:
        teacher, decoder = TeacherNetwork(input_size), ResidualDecoder()
        teacher.head.load_state_dict(tensors)
        if (decoder_path := checkpoint.with_name("decoder.safetensors")).exists():
            decoder.load_state_dict(load_file(decoder_path))
        network = DecodedTeacher(teacher, decoder)
    else:
        network = GeneralNetwork(input_size)
        network.load_state_dict({name: tensors[f"network.{name}"] for name in network.state_dict()})
    for layer in network.eval().modules():
        if isinstance(layer, ConvNorm):
            layer.fuse()
    return network


def trace_graph(network: GeneralNetwork, width: int, height: int) -> onnx.ModelProto:
    buffer, example = io.BytesIO(), torch.zeros(1, height, width, 3, dtype=torch.uint8)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # shapes become constants, as intended
        names = {"input_names": ["images"], "output_names": ["boxes", "embeddings"]}
        options = {"opset_version": 17, "dynamo": False, "do_constant_folding": False}  # folding expands INT8 weights
        torch.onnx.export(GeneralGraph(network).eval(), (example,), buffer, **options, **names)
        outputs = GeneralGraph(network)(example)
    model = onnx.load_from_string(buffer.getvalue())
    for info, output in zip(model.graph.output, outputs, strict=True):
        info.CopyFrom(onnx.helper.make_tensor_value_info(info.name, onnx.TensorProto.FLOAT, output.shape))
    return model


def read_calibration_batches(image_directory: Path) -> Iterator[Tensor]:
    """Yield single images and mosaics of four, which have the detail of a served frame, as [1, 3, H, W] in [0, 1]."""
    images = (cv2.imread(str(path)) for path in sorted(image_directory.glob("*.jpg")))
    for side_count in (1, 2) * (CALIBRATION_IMAGE_COUNT // 2):
        mosaic = np.vstack([np.hstack([next(images) for _ in range(side_count)]) for _ in range(side_count)])
        yield torch.from_numpy(cv2.resize(mosaic, CALIBRATION_SIZE)).permute(2, 0, 1)[None] / 255


def shorten_names(graph: onnx.GraphProto) -> None:
    """The tracer's names would take a third of each graph's file."""
    names = {each.name: each.name for each in (*graph.input, *graph.output)} | {"": ""}
    for tensor in graph.initializer:
        tensor.name = names.setdefault(tensor.name, f"t{len(names)}")
    for index, node in enumerate(graph.node):
        node.name = f"n{index}"
        for field in (node.input, node.output):
            field[:] = [names.setdefault(name, f"t{len(names)}") for name in field]


def write_graph(model: onnx.ModelProto, path: Path, offsets: dict[bytes, int]) -> None:
    """Weights go to `offsets`, the content of the shared `WEIGHTS_FILE`. Float matrices are stored as float16.

    Vectors stay in the graph, and masks get a cast: `fold_constants` embeds only the external tensors that it folds.
    """
    for node in list(model.graph.node):
        if node.op_type == "Constant" and (value := node.attribute[0].t).data_type == onnx.TensorProto.BOOL:
            model.graph.initializer.append(numpy_helper.from_array(numpy_helper.to_array(value), node.output[0]))
            model.graph.node.remove(node)
    for tensor in list(model.graph.initializer):
        name, data_type, array = tensor.name, tensor.data_type, numpy_helper.to_array(tensor)
        if array.ndim < 2 or array.size < MIN_EXTERNAL_VALUE_COUNT:
            continue
        if data_type in STORED_TYPES and array.squeeze().ndim > 1:
            tensor.CopyFrom(numpy_helper.from_array(array.astype(STORED_TYPES[data_type]), f"{name}.stored"))
            model.graph.node.insert(0, onnx.helper.make_node("Cast", [tensor.name], [name], to=data_type))
        else:
            tensor.CopyFrom(numpy_helper.from_array(array, name))
        offset = offsets.setdefault(tensor.raw_data, sum(map(len, offsets)))
        onnx.external_data_helper.set_external_data(tensor, WEIGHTS_FILE, offset, len(tensor.raw_data))
        tensor.ClearField("raw_data")
    shorten_names(model.graph)
    path.write_bytes(model.SerializeToString())


def main(checkpoint: Path, image_directory: Path, output_directory: Path = GENERAL_DIRECTORY) -> None:
    output_directory.mkdir(exist_ok=True)
    convs = quantize_convolutions(load_network(checkpoint, CALIBRATION_SIZE), read_calibration_batches(image_directory))
    offsets: dict[bytes, int] = {}
    for width, height in INPUT_SIZES:
        network = load_network(checkpoint, (width, height))
        for suffix, quantizes_input in ((".onnx", False), (".int8.onnx", True)):
            for name, conv in convs.items():
                conv.quantizes_input = quantizes_input
                network.set_submodule(name, conv)
            write_graph(trace_graph(network, width, height), output_directory / f"{width}x{height}{suffix}", offsets)
    (output_directory / WEIGHTS_FILE).write_bytes(b"".join(offsets))
    tokens, *_, queries = network.get_classifiers()
    state = torch.nn.ModuleDict({"tokens": tokens, "queries": queries}).state_dict()
    (output_directory / "classes.safetensors").write_bytes(save({name: each.clone() for name, each in state.items()}))


if __name__ == "__main__":
    typer.run(main)
