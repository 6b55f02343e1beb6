import torch
from safetensors.torch import load_file

from recipes.general.augmentation import Batch
from recipes.general.decoder import CONFIG, EncoderOutputs, ResidualDecoder, pool_boxes, select_queries
from recipes.general.losses import compute_refinement_loss
from rtiod.models.boxes import cxcywh_from_xyxy
from rtiod.models.general_network import CLASS_COUNT, Candidates, generate_anchors
from support import ROOT

SIDE = 160
ANCHORS = generate_anchors(SIDE, SIDE)[None]


def run_decoder(decoder):
    torch.manual_seed(0)
    encoder = EncoderOutputs(ANCHORS, torch.rand(1, ANCHORS.shape[1], 128), torch.randn(1, 384, 10, 10))
    return decoder(encoder, Candidates(ANCHORS[:, :5], torch.randn(1, 5, 512)))[-1]


def test_residual_decoder_changes_queries_only_when_trained():
    decoder = ResidualDecoder()
    cxcywh, corrections = run_decoder(decoder)
    assert torch.equal(cxcywh, ANCHORS[:, :5])
    assert not corrections.any()
    decoder.load_state_dict(load_file(ROOT / "recipes/general/decoder.safetensors"))
    cxcywh, corrections = run_decoder(decoder)
    assert (cxcywh - ANCHORS[:, :5]).abs().max() > 0.5
    assert corrections.all()


def test_select_queries_duplicate_votes_but_is_not_selected():
    cxcywh, logits = ANCHORS.clone(), torch.full((1, ANCHORS.shape[1], 80), -9.0)
    cxcywh[0, :2], logits[0, :2, 3] = torch.tensor([(500.0, 500, 40, 40), (504, 500, 40, 40)]), torch.tensor([2, 1.99])
    queries = select_queries(Candidates(cxcywh, torch.arange(len(logits[0]))[None, :, None]), logits)
    token_indices = queries.embeddings.flatten().tolist()
    assert len(token_indices) == CONFIG.queries
    assert token_indices[0] == 0
    torch.testing.assert_close(queries.cxcywh[0, 0], torch.tensor([502.0, 500, 40, 40]), atol=0.05, rtol=0)
    assert 1 not in token_indices


def test_pool_boxes_weights_tokens_by_covered_area():
    level = torch.tensor([[[[0.0, 4], [8, 100]]]])
    pooled = pool_boxes(level, torch.tensor([[(0.0, 0, 1, 2), (0.5, 0, 2, 1)]]))
    torch.testing.assert_close(pooled.flatten(), torch.tensor([4, 8 / 3]), atol=0.01, rtol=0)


def test_refinement_loss_raises_scores_of_duplicates_and_lowers_those_of_background():
    xyxy = torch.tensor([[(10.0, 10, 50, 50), (10, 10, 50, 51), *[(90, 90, 130, 130)] * 8]])
    quadrants, is_gtsdb = torch.full((1, 4, 4), float(SIDE)), torch.zeros(1, 4, dtype=torch.bool)
    logits = torch.zeros(1, 10, CLASS_COUNT, requires_grad=True)
    batch = Batch(torch.empty(0), xyxy[:, :1], torch.tensor([[3]]), quadrants, is_gtsdb)
    compute_refinement_loss(logits, cxcywh_from_xyxy(xyxy), batch).backward()
    assert (logits.grad[0, :, 3] < 0).tolist() == [True, True] + [False] * 8
    assert (logits.grad[0, :, 4] > 0).all()
