import json

import pytest

from rtiod import RtiodError
from rtiod_runtime.outputs.detection_files import open_detections_output
from rtiod_runtime.outputs.record_file import RecordFile, find_archives, format_csv, read_records
from rtiod_runtime.utils.output_paths import OutputGuard


def write_records(path, source, frames, append=False, max_bytes=None, columns=("source", "frame")):
    is_csv = path.suffix == ".csv"
    file = RecordFile(path, lambda: append, format_csv([columns]) if is_csv else "", max_bytes)
    for frame in frames:
        record = {"source": str(source), "frame": frame}
        file.write(format_csv([map(record.get, columns)]) if is_csv else json.dumps(record) + "\n")
    file.close()


def read_frames(*paths):
    return [int(record["frame"]) for path in paths for record in read_records(path)]


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
@pytest.mark.parametrize("source", ["camera 0", "rtsp://camera/live", "/dev/null", "http://camera/live.mp4"])
def test_record_file_live_records_survive_file_runs(name, source, tmp_path):
    path = tmp_path / name
    write_records(path, "moved.mp4", [0])
    write_records(path, __file__, [1])
    write_records(path, source, [2], append=True)
    write_records(path, __file__, [3])
    assert read_frames(path) == [1, 2, 3]


def test_coco_results_over_camera_records_are_rejected(tmp_path):
    write_records(tmp_path / "out.json", "camera 0", [0])
    with pytest.raises(RtiodError, match="has records of camera 0"):
        open_detections_output(tmp_path / "out.json", OutputGuard(), images=[tmp_path / "a.jpg"]).__enter__()


def test_record_file_other_csv_columns_are_archived(tmp_path):
    write_records(tmp_path / "out.csv", "camera 0", [0])
    write_records(tmp_path / "out.csv", "camera 0", [1], append=True, columns=("source", "frame", "time"))
    assert (read_frames(tmp_path / "out.000001.csv"), read_frames(tmp_path / "out.csv")) == ([0], [1])


@pytest.mark.parametrize("name", ["out[1].jsonl", "out.csv"])
def test_record_file_size_limit_keeps_newest_records_across_restarts(name, tmp_path):
    path = tmp_path / name
    (user_file := path.with_stem(f"{path.stem}.2026")).touch()
    for start in range(0, 3000, 500):
        write_records(path, "camera 0", range(start, start + 500), append=True, max_bytes=10_000)
        assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= 10_000
    frames = read_frames(*find_archives(path).values(), path)
    assert frames == list(range(frames[0], 3000))
    assert 200 < len(frames) < 1000
    assert user_file.exists()


def test_record_file_truncated_by_logrotate_gets_header_again(tmp_path):
    file = RecordFile(tmp_path / "out.csv", header="frame\n")
    file.write("0\n")
    (tmp_path / "out.csv").write_text("")
    file.write("1\n")
    file.close()
    assert (tmp_path / "out.csv").read_text() == "frame\n1\n"


def test_read_records_csv_cut_inside_quotes_hides_no_later_row(tmp_path):
    (tmp_path / "out.csv").write_text('source,frame\na.mp4,0\n"b,c\n\0\0camera 0,2\n')
    assert read_frames(tmp_path / "out.csv") == [0, 2]
