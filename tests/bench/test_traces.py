import pytest
from traces import read_jobs

HEADER = "num_gpu,gpu_milli,qos,creation_time,deletion_time\n"


@pytest.mark.parametrize("header", [HEADER, "\ufeff" + HEADER.upper().replace(",", " , ")])
def test_jobs_come_in_order_with_their_length_and_priority(tmp_path, header):
    path = tmp_path / "jobs.csv"
    path.write_text(header + "8,1000,LS,50,70\r\n\r\n0,0,LS,0,9\r\n1,250,be,10,40\r\n")
    assert read_jobs(path) == [(10, 30, 1, 250, -1), (50, 20, 8, 1000, 0)]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("1,250,BE.,10,40", "qos: 'BE.' is not"),
        ("9,250,BE,10,40", "num_gpu: '9' is not"),
        ("1,250,BE,40,10", "deletion_time is before"),
        ("1;250;BE;10;40", "has no gpu_milli"),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, cause):
    path = tmp_path / "jobs.csv"
    path.write_text(HEADER + row)
    with pytest.raises(ValueError, match=f"jobs.csv:2: {cause}"):
        read_jobs(path)
