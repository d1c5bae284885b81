import pytest
from request_traces import generated_requests, play, read_requests, unloaded_under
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


def test_requests_come_in_order_and_a_bad_time_is_named(tmp_path):
    path = tmp_path / "requests.csv"
    header = "gmt_create,exec_time_seconds,checkpoint_model_version_id\n"
    path.write_text(header + "1970-01-02 00:00:00,2.5,b\n1970-01-01 00:01:00,0.3E+01,a\n")
    assert read_requests(path) == [(60, 3, "a"), (86400, 2.5, "b")]
    path.write_text(header + "01/02/1970 00:00,2.5,b\n")
    with pytest.raises(ValueError, match="csv:2: gmt_create: '01/02/1970 00:00' is not"):
        read_requests(path)


def test_the_policy_of_serve_misses_less_than_least_recently_used():
    requests = generated_requests()
    got = play(requests)
    assert (got["answered"], got["most_loaded"]) == (len(requests), 12)
    assert unloaded_under(requests, True) < got["unloaded"] < unloaded_under(requests, False)
