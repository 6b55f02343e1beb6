from huggingface_hub import constants

from rtiod.models.pretrained import hub


def test_download_with_huge_timeouts_clamps_them_below_poll_limit(monkeypatch):
    timeouts = []

    def fake_download(_hub_id, filename):
        timeouts.extend((constants.HF_HUB_ETAG_TIMEOUT, constants.HF_HUB_DOWNLOAD_TIMEOUT))
        return filename

    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**15)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 10**15)
    monkeypatch.setattr(hub, "hf_hub_download", fake_download)
    hub.download_hub_file("owner/model", "config.json")
    assert max(timeouts) * 1000 < 2**31
