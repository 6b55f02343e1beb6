"""Downloads from the Hugging Face hub."""

from pathlib import Path

from huggingface_hub import constants, hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

from rtiod_runtime.errors import RtiodError

_MAX_TIMEOUT_SECONDS = 24 * 3600


def download_hub_file(hub_id: str, filename: str) -> Path:
    # The hub client passes these environment settings to poll(), which overflows at 2**31 milliseconds.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    try:
        return Path(hf_hub_download(hub_id, filename))
    except (OSError, ValueError, EntryNotFoundError) as error:
        cause = str(error.__cause__ or error).splitlines()[0]
        raise RtiodError(
            f"cannot download {filename} of {hub_id} from huggingface.co ({cause}); check the id and the network, "
            "or copy the Hugging Face cache from a machine that has it"
        ) from None
