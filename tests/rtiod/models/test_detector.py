import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from rtiod.models.backbones.resnet import ResNet
from rtiod.models.boxes import (
    compute_generalized_iou,
    compute_nms_mask,
    cxcywh_from_xyxy,
    pairwise_iou,
    xyxy_from_cxcywh,
)
from rtiod.models.config import PRESETS, BackboneConfig
from rtiod.models.decoder import DenoisingQueries
from rtiod.models.detector import DetectionModel
from rtiod.models.input_images import CONTEXT, PATCH_SIDE, InputImages
from rtiod.models.pretrained.imagenet import prune_channels
from rtiod.models.weights import copy_weights, create_fused_model
from rtiod_runtime.inference import detections
from rtiod_runtime.model_store.preprocessing import Preprocessing

PREPROCESSING = Preprocessing(width=256, height=128)


def create_random_boxes(seed, count):
    return xyxy_from_cxcywh(torch.rand(count, 4, generator=torch.Generator().manual_seed(seed)) + 0.01)


@torch.no_grad()
def calibrate_batch_norms(model, images):
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 0.9
    model.decode(images, model.heads, 12)


def create_model_and_images(preset):
    torch.manual_seed(0)
    model = DetectionModel(
        PRESETS[preset].model_copy(update={"queries": 12, "min_objectness": 0.99}), PREPROCESSING, classes=3
    )
    images = torch.randint(256, (2, 128, 256, 3), dtype=torch.uint8)
    calibrate_batch_norms(model, images)
    return model.eval().requires_grad_(False), images


@given(st.integers(0, 10**6))
def test_box_conversions_round_trip_and_iou_equals_numpy(seed):
    a, b = create_random_boxes(seed, 5), create_random_boxes(seed + 1, 7)
    torch.testing.assert_close(xyxy_from_cxcywh(cxcywh_from_xyxy(a)), a)
    np.testing.assert_allclose(pairwise_iou(a, b), detections.compute_pairwise_iou(a.numpy(), b.numpy()), atol=1e-5)


def test_generalized_iou_equals_formula():
    a, b = torch.tensor([0.0, 0, 2, 2]), torch.tensor([1.0, 1, 3, 3])
    assert compute_generalized_iou(a, b).item() == pytest.approx(1 / 7 - 2 / 9)


def test_nms_mask_with_tied_scores_keeps_first():
    boxes = torch.tensor([[0.0, 0, 1, 1], [0, 0, 1, 1], [0, 0, 1, 0.9], [2, 2, 3, 3]])
    assert compute_nms_mask(boxes, torch.tensor([0.8, 0.8, 0.5, 0.1]), 0.6).tolist() == [0, 1, 1, 0]


def test_patches_equal_pixels_around_box():
    images = InputImages(torch.randint(256, (1, 64, 128, 3), dtype=torch.uint8))
    box = torch.tensor([[[48 / 128, 24 / 64, PATCH_SIDE / CONTEXT / 128, PATCH_SIDE / CONTEXT / 64]]])
    torch.testing.assert_close(images.crop_rois(box), images.pixels[:, :, 8:40, 32:64], atol=0.01, rtol=0)


@pytest.mark.parametrize("preset", ["small", "tiny"])
@torch.no_grad()
def test_model_output_is_invariant_to_fusion_batching_and_denoising(preset):
    model, images = create_model_and_images(preset)
    expected = model(images).scores
    torch.testing.assert_close(create_fused_model(model)(images).scores, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(model(images[1:]).scores, expected[1:, :12], atol=1e-4, rtol=0)

    denoising = DenoisingQueries(torch.rand(2, 6, 4) / 2 + 0.1, torch.arange(6).expand(2, -1) // 3)
    plain, denoised = (model.decode(images, [model.base], 12, each)[0].logits[-1] for each in (None, denoising))
    torch.testing.assert_close(denoised[:, :12], plain, atol=1e-4, rtol=0)


@pytest.mark.parametrize("preset", ["small", "tiny"])
@torch.no_grad()
def test_model_with_branch_appends_queries_and_columns_only(preset):
    model, images = create_model_and_images(preset)
    before = model(images[:1])
    copy_weights(model.base, model.add_branch(4).eval())
    boxes, scores, embeddings = (part[0] for part in model(images[:1]))
    assert torch.equal(boxes[:12], before.boxes[0])
    assert torch.equal(scores, torch.block_diag(before.scores[0], scores[12:, 3:]))
    assert torch.equal(embeddings, functional.pad(before.embeddings[0], (0, 0, 0, 12)))
    torch.testing.assert_close(scores[12:, 3:6], before.scores[0], atol=0.01, rtol=0)


@pytest.mark.parametrize(("tokens_above", "minimum", "maximum"), [(1, 3, 3), (40, 4, 40), (300, 128, 128)])
@torch.no_grad()
def test_query_count_follows_image_and_padding_changes_no_output(tokens_above, minimum, maximum):
    torch.manual_seed(0)
    config = PRESETS["small"].model_copy(update={"queries": 3, "embedder": True})
    model, images = DetectionModel(config, PREPROCESSING, 3), torch.randint(256, (1, 256, 256, 3), dtype=torch.uint8)
    calibrate_batch_norms(model, images)
    objectness = model.eval().decode(images, model.heads, 1)[0].memory.tokens.logits.flatten().sigmoid()
    config = config.model_copy(update={"min_objectness": objectness.topk(tokens_above + 1).values[-2:].mean().item()})
    weights, model = model.state_dict(), DetectionModel(config, PREPROCESSING, 3).eval()
    model.load_state_dict(weights)
    dynamic = model(images)
    model.fixed_shapes = True
    fixed, count = model(images), dynamic.boxes.shape[1]
    assert minimum <= count <= maximum
    assert fixed.boxes.shape[1] == 128
    assert not fixed.scores[:, count:].any()
    torch.testing.assert_close([part[:, :count] for part in fixed], list(dynamic), atol=1e-3, rtol=0)
    torch.testing.assert_close(dynamic.embeddings.norm(dim=-1), dynamic.scores.any(-1).float())


@torch.no_grad()
def test_prune_channels_reconstructs_redundant_channels():
    """The teacher has every channel twice, so half of them lose nothing."""
    torch.manual_seed(0)
    narrow = BackboneConfig(stem_width=4, widths=(4, 8, 8, 8), depths=(1, 1, 1, 1), variant_d=False)
    teacher = ResNet(narrow.model_copy(update={"stem_width": 8, "widths": (8, 16, 16, 16)})).eval()
    for name, tensor in teacher.state_dict().items():
        if name.endswith("conv.weight"):
            tensor[len(tensor) // 2 :] = tensor[: len(tensor) // 2].mul_(2)
        elif name.endswith("norm.bias"):
            tensor.fill_(0.2)
    student, pixels = ResNet(narrow), torch.randn(8, 3, 128, 128)
    prune_channels(student, teacher, pixels)
    actual, expected = (model(pixels)[0].transpose(0, 1).flatten(1) for model in (student, teacher))
    assert functional.cosine_similarity(actual[:, None], expected[None], dim=-1).amax(1).min() > 0.99
