"""The CUDA kernels' own source, compiled for the host and by NVRTC."""

import numpy as np
import pytest
import torch

from fake_gpu import install_host_kernels
from rtiod.models.weights import TorchBackend, load_model
from rtiod_export.parity import FP32_TOLERANCE, compute_agreement, run_backend
from rtiod_export.plugin.kernel import Layout, build_kernel_source
from rtiod_export.plugin.torch_attention import compute_attention, fuse_attention
from rtiod_runtime.backends.gpu import nvrtc
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.model_store.directory import STARTER_PATH
from rtiod_runtime.model_store.preprocessing import Preprocessing
from rtiod_runtime.model_store.version import Version
from rtiod_runtime.utils.gpu_device import Gpu

pytest.importorskip("cuda.bindings")
from rtiod_runtime.backends.gpu.resize import build_resize_source, resize_on_device


@pytest.fixture(autouse=True)
def host_kernels(monkeypatch):
    install_host_kernels(monkeypatch)


def compute_reference(values, offsets, logits, boxes, layout):
    batch, queries = boxes.shape[:2]
    scale = layout.offset_scale / torch.tensor(layout.points).repeat_interleave(torch.tensor(layout.points))
    offsets, boxes = offsets.reshape(batch, queries, layout.heads, -1, 2), boxes[:, :, None, None]
    grids = (2 * (boxes[..., :2] + offsets * boxes[..., 2:] * scale[:, None]) - 1).transpose(1, 2).flatten(0, 1)
    shapes = list(zip(layout.heights, layout.widths, strict=True))
    levels = values.float().split([height * width for height, width in shapes], 1)
    samples = [
        torch.grid_sampler(level.mT.reshape(-1, layout.channels, *shape), grid, 0, 0, False)
        for level, shape, grid in zip(levels, shapes, grids.split(layout.points, 2), strict=True)
    ]
    weights = logits.reshape(batch, queries, layout.heads, -1).softmax(-1).transpose(1, 2).flatten(0, 1)
    return (torch.cat(samples, -1) * weights[:, None]).sum(-1).reshape(batch, -1, queries).mT


@pytest.mark.parametrize("seed", range(8))
def test_attention_kernel_random_layout_matches_grid_sample(seed):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    levels, heads, batch, queries = rng.integers(1, (5, 9, 4, 40)).tolist()
    heights, widths, points = (tuple(rng.integers(1, top, levels).tolist()) for top in (20, 30, 7))
    points = points if seed % 3 else (4,) * levels  # v2's layout, and v1's
    layout = Layout(heights, widths, points, heads, int(rng.choice((3, 6, 16, 32))), rng.uniform(0.3, 1))
    values = torch.randn(batch, np.dot(heights, widths), heads * layout.channels).to(
        (torch.float32, torch.float16)[seed % 2]
    )
    offsets, logits = (
        4 * torch.randn(batch, queries, heads * sum(points) * 2),
        40 * torch.randn(batch, queries, heads * sum(points)),
    )
    boxes = torch.rand(batch, queries, 4)
    boxes[:, 1::4] = torch.tensor([seed % 2, seed // 2 % 2, 0, 0])  # exactly on a corner
    offsets[:, 2::4] *= 1e12
    expected = compute_reference(values, offsets, logits, boxes, layout)
    assert expected.abs().max() > 0.01
    torch.testing.assert_close(compute_attention(values, offsets, logits, boxes, *layout), expected, atol=1e-4, rtol=0)


def test_fuse_attention_starter_detections_unchanged(frames):
    version = Version.read(1, STARTER_PATH)
    plain, fused = load_model(version), load_model(version)
    fuse_attention(fused)
    outputs = [
        run_backend(TorchBackend(each), [frames[0].read()], version.manifest.preprocessing) for each in (plain, fused)
    ]
    assert compute_agreement(*outputs, FP32_TOLERANCE) > 0.999


@pytest.mark.parametrize("fit", ["letterbox", "stretch", "contain"])
@pytest.mark.parametrize("size", [(100, 77), (301, 203), (256, 128), (1600, 1200), (40, 200)])
def test_resize_on_device_matches_prepare_input(fit, size):
    preprocessing = Preprocessing(width=256, height=128, fit=fit, pad_color=(10, 20, 30))
    frame = np.random.default_rng(0).integers(0, 256, (size[1], size[0], 3), np.uint8)
    resized = np.zeros((128, 256, 3), np.uint8)
    resize_on_device(frame.ctypes.data, *size, resized.ctypes.data, preprocessing, 0)
    np.testing.assert_allclose(resized.astype(int), preprocessing.prepare_input(frame), atol=2)


@pytest.mark.parametrize(("architecture", "driver"), [(75, 12020), (87, 12060), (90, 13000), (110, 13000)])
def test_compile_cubin_every_kernel_has_driver_abi(architecture, driver):
    gpu, layout = Gpu("a GPU", architecture, driver), Layout((80, 40, 20), (80, 40, 20), (4, 4, 4), 8, 32, 0.5)
    for half in (False, True):
        assert b"deformable_attention" in nvrtc.compile_cubin(build_kernel_source(layout, half), gpu)
    cubin = nvrtc.compile_cubin(build_resize_source(Preprocessing(width=640, height=640)), gpu)
    assert b"resize_frame" in cubin
    # Both NVRTCs are installed. This byte of the ELF header is the version of the ABI.
    assert cubin[8] == {12: 7, 13: 8}[driver // 1000]


def test_compile_cubin_nvrtc_newer_than_driver_raises_with_remedy(monkeypatch):
    list_paths = nvrtc._list_library_paths
    monkeypatch.setattr(nvrtc, "_list_library_paths", lambda major: list_paths(major) if major == 13 else [])
    monkeypatch.setattr(nvrtc, "_load_library", nvrtc._load_library.__wrapped__)
    with pytest.raises(RtiodError, match=r"driver is for CUDA 12.*nvidia-cuda-nvrtc-cu12"):
        nvrtc.compile_cubin("", Gpu("Orin", 87, 12060))


def test_compile_cubin_unknown_architecture_raises():
    with pytest.raises(RtiodError, match=r"NVRTC 12\.\d+ cannot compile for sm_110 \(.+\)"):
        nvrtc.compile_cubin("", Gpu("Thor", 110, 12060))
