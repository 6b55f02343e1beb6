import numpy as np
import pytest

from rtiod import RtiodError
from rtiod_runtime.serving.region_filter import RegionFilter

BOXES = np.array([(10, 10, 30, 20), (150, 10, 190, 50), (150, 80, 160, 90)], np.float32)


@pytest.mark.parametrize(
    ("zones", "min_box_size", "expected"),
    [
        ([], 0, [0, 1, 2]),
        ([], 20, [0, 1]),
        (["0.5,0 1,0 1,1 0.5,1"], 0, [1, 2]),
        (["100,0;200,0;200,100;100,100"], 20, [1]),
        (["[[0, 0], [80, 0], [0, 80]]", "0.5,0.6,1,0.6,1,1,0.5,1"], 0, [0, 2]),
    ],
)
def test_region_filter_zones_and_size_select_boxes(zones, min_box_size, expected):
    region = RegionFilter(zones, min_box_size)
    assert np.flatnonzero(region.compute_mask(BOXES, (200, 100))).tolist() == expected
    assert region.compute_mask(BOXES[:0], (200, 100)).shape == (0,)


@pytest.mark.parametrize("zone", ["", "left", "0,0 1,1", "0,0 1,1 2", "0,0 1,1 2,2", "0,0 1,0 nan,1"])
def test_region_filter_invalid_zone_raises(zone):
    with pytest.raises(RtiodError, match="--zone"):
        RegionFilter([zone])
