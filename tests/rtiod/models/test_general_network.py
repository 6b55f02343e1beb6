import numpy as np
import torch

from rtiod.models.general_network import EMBEDDING_WIDTH, GeneralGraph, GeneralNetwork
from rtiod_runtime.inference.general_network import QUERY_COUNT, decode_boxes, generate_anchors

WIDTH, HEIGHT = 128, 96


def run_graph(network):
    images = torch.randint(256, (1, HEIGHT, WIDTH, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        return (output[0].numpy() for output in GeneralGraph(network).eval()(images))


def test_general_graph_untrained_outputs_queries_then_runtime_anchors():
    boxes, embeddings = run_graph(GeneralNetwork((WIDTH, HEIGHT)))
    anchors = generate_anchors(WIDTH, HEIGHT)
    assert embeddings.shape == (QUERY_COUNT + len(anchors), EMBEDDING_WIDTH)
    np.testing.assert_allclose(boxes[QUERY_COUNT:], decode_boxes(np.zeros((len(anchors), 4)), anchors))


def test_general_graph_decoder_refines_only_query_boxes():
    network = GeneralNetwork((WIDTH, HEIGHT))
    before, _ = run_graph(network)
    network.refiner.layers[0].box_head.layers[-1].bias.data[0] = 1
    after, _ = run_graph(network)
    assert (after[:QUERY_COUNT, 0] > before[:QUERY_COUNT, 0]).all()
    np.testing.assert_array_equal(after[QUERY_COUNT:], before[QUERY_COUNT:])
