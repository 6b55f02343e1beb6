import pytest
import torch
from torch import nn

from recipes.general.quantization import quantize_convolutions


@pytest.mark.parametrize("quantizes_input", [False, True])
def test_quantize_convolutions_outlier_channel_keeps_output_within_two_percent(quantizes_input):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(32, 48, 1), nn.ReLU(), nn.Conv2d(48, 32, 3, 2, 1), nn.Conv2d(32, 32, 3, 1, 1))
    batches = torch.randn(9, 1, 32, 24, 24)
    batches[:, :, 0] = 300 + 100 * batches[:, :, 0]
    network[0].weight.data[:, 0] /= 100
    expected = network(batches[-1])
    convs = quantize_convolutions(network, batches[:-1])
    assert set(convs) == {"0", "2"}  # the last has a signed, zero-padded input
    for name, conv in convs.items():
        conv.quantizes_input = quantizes_input
        network.set_submodule(name, conv)
    assert 0 < (network(batches[-1]) - expected).norm() / expected.norm() < 0.02
