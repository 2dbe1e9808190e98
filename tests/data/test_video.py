from rlplatform.data.formats.video import Decoder, index_video
from tests.data import files


def test_a_video_is_read_though_a_tag_is_not_utf_8(tmp_path):
    files.write_video(path := tmp_path / "a.mp4", [3, 4])
    before, after = path.read_bytes().split(b"VideoHandler")
    path.write_bytes(before + b"Vid\xe9oHandler" + after)
    assert files.number_in(Decoder().picture(index_video(path), 1)) == 4
