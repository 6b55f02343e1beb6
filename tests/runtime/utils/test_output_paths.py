import pytest

from rtiod import RtiodError
from rtiod_runtime.utils.output_paths import IMAGE_FILE, OutputGuard
from support import STORED_MODELS


@pytest.mark.parametrize("name", ["versions/0001/a.jpg", "cache/a.jpg", "changes/a.jpg", "checks/signs/00000.jpg"])
def test_claim_path_among_model_files_raises(name):
    with pytest.raises(RtiodError, match="among the files of the model"):
        OutputGuard().claim(STORED_MODELS / "format-4" / name, IMAGE_FILE)
