"""A tiny ONNX graph with the interface of the general network, and its NumPy reference."""

import numpy as np
import onnx
import onnx.parser

IMAGE_SHAPE = (64, 96, 3)
_WEIGHTS = np.random.default_rng(0).random((288, 8), np.float32)


def build_toy_graph():
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        toy (uint8[1, 64, 96, 3] images) => (float[1, 64, 3] boxes, float[1, 64, 8] embeddings) {
            pixels = Cast <to = 1> (images)
            boxes = ReduceMean <axes = [2], keepdims = 0> (pixels)
            shape = Constant <value_ints = [1, 64, 288]> ()
            rows = Reshape (pixels, shape)
            embeddings = MatMul (rows, weights)
        }
    """)
    model.graph.initializer.append(onnx.numpy_helper.from_array(_WEIGHTS, "weights"))
    return model


def save_toy_graph(directory):
    """As in the packaged graphs, the external weights reach their node through a Cast."""
    model = build_toy_graph()
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(_WEIGHTS.astype(np.float64), "stored"))
    model.graph.node.insert(0, onnx.helper.make_node("Cast", ["stored"], ["weights"], to=onnx.TensorProto.FLOAT))
    onnx.save(model, path := directory / "toy.onnx", save_as_external_data=True, location="weights.bin")
    return path


def compute_toy_outputs(image):
    return image.mean(1), image.reshape(64, -1) @ _WEIGHTS
