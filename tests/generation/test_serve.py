"""The server's HTTP interface: results, batching, limits and errors."""

import json
import random
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import finish_process, format_flags, make_toy_pairs, start_process, write_pairs
from support.server import make_spy, read_response, run_server, run_server_process, wait_until

import s2s_cli
from s2s_cli.config.generation import SearchConfig
from s2s_cli.generation.server import batching
from s2s_cli.generation.server.batching import compute_costs, estimate_costs

WORDS = [word for word, _ in make_toy_pairs(600)]
SAMPLING_OPTIONS = {"sample": True, "samples": 3, "temperature": 3, "seed": 7}
SEARCH_OPTIONS = [
    {},
    {"greedy": True},
    {"beam": 3, "nbest": 2, "attention": True},
    SAMPLING_OPTIONS,
    {"prefix": "B", "ban": "A"},
]
LARGE_OPTIONS = {"beam": 64, "max_length": 200}  # makes even one line a large request


@pytest.fixture(scope="module")
def generator(toy_model):
    return s2s_cli.load(toy_model, precision="fp32", threads=1)


@pytest.fixture(scope="module")
def client(generator):
    with run_server(generator, allow_host="Models.example") as client:
        yield client


def is_json_close(actual, expected):
    """Return whether `actual` equals `expected`, allowing for floating-point differences between batch shapes."""
    if isinstance(expected, dict):
        return list(actual) == list(expected) and is_json_close(list(actual.values()), list(expected.values()))
    if isinstance(expected, list):
        return len(actual) == len(expected) and all(map(is_json_close, actual, expected))
    return actual == (pytest.approx(expected, abs=1e-3) if isinstance(expected, float) else expected)


def generate_records(generator, lines, **options):
    return [result.as_record() for result in generator.search(lines, **options)]


def block_batcher(client, spy, **options):
    """Send a request with `options` that blocks its batcher until `spy.gate` is released. Return its connection."""
    connection = client.start_request({"lines": ["block"], **options})
    wait_until(lambda: ["block"] in spy.batches)
    return connection


@pytest.mark.parametrize("options", SEARCH_OPTIONS)
def test_endpoint_matches_generate_command(s2s, client, toy_model, options):
    lines = ["abc", "", "  fe d ", "한글 <b>", "a" * 3000, "abc"]
    arguments = [argument for argument in format_flags(options) if argument != "True"]
    cli_result = s2s("generate", toy_model, "--json", "--precision", "fp32", *arguments, stdin="\n".join(lines), code=2)
    assert is_json_close(client.get_results(lines, **options), [json.loads(line) for line in cli_result.lines])


def test_endpoint_isolates_concurrent_requests(client, generator, monkeypatch):
    monkeypatch.setattr(batching, "_MAX_BATCH_COST", 3000)  # so that requests are split as well as merged
    rng = random.Random(0)
    requests = [(rng.sample(WORDS, rng.choice([0, 1, 1, 5, 100])), rng.choice(SEARCH_OPTIONS)) for _ in range(40)]
    with ThreadPoolExecutor(16) as pool:
        actual = list(pool.map(lambda request: client.get_results(request[0], **request[1]), requests))
    assert is_json_close(actual, [generate_records(generator, lines, **options) for lines, options in requests])


def test_batcher_merges_requests_with_equal_options(generator):
    spy = make_spy(generator)
    requests = [(["ab"], SAMPLING_OPTIONS), (["cd"], {}), (["ab", "ef"], SAMPLING_OPTIONS), (["fa"], {"seed": 1})]
    with run_server(spy) as client:
        blocking = block_batcher(client, spy)
        queued = [client.start_request({"lines": lines, **options}) for lines, options in requests]
        client.wait_for_queue(5)
        spy.gate.release()
        assert read_response(blocking).status == 200
        for connection, (lines, options) in zip(queued, requests):
            expected = generate_records(generator, lines, **options)
            assert is_json_close(read_response(connection).json["results"], expected)
    assert sorted(map(sorted, spy.batches)) == [["ab", "ab", "ef"], ["block"], ["cd", "fa"]]


def test_batcher_isolates_failing_request(generator):
    spy = make_spy(generator)
    with run_server(spy) as client:
        blocking = block_batcher(client, spy)
        queued = [client.start_request({"lines": [line]}) for line in ("ab", "fail", "cd")]
        client.wait_for_queue(4)
        spy.gate.release()
        _, before, failed, after = map(read_response, [blocking, *queued])
    assert sorted(spy.batches[1]) == ["ab", "cd", "fail"]
    assert [response.json["results"][0]["text"] for response in (before, after)] == ["A B", "C D"]
    assert failed.status == 500 and "secret" not in failed.json["error"]


@pytest.mark.parametrize("options", [LARGE_OPTIONS, {"greedy": True, "max_length": 4096}])
def test_large_requests_do_not_block_small_requests(generator, options):
    spy = make_spy(generator)
    with run_server(spy, max_queue=2) as client:
        large = block_batcher(client, spy, **options)
        assert client.send_request({"lines": ["ab"], **LARGE_OPTIONS}).status == 503
        assert client.get_results(["ab"])[0]["text"] == "A B"
        assert client.get_health().json["status"] == "ok"
        spy.gate.release()
        assert read_response(large).status == 200


def test_batcher_schedules_shorter_request_first(generator):
    spy = make_spy(generator)
    with run_server(spy) as client:
        longer = client.start_request({"lines": ["block"] + ["ab"] * 20, **LARGE_OPTIONS})
        wait_until(lambda: spy.batches)
        shorter = client.start_request({"lines": ["cd"], **LARGE_OPTIONS})
        client.wait_for_queue(2)
        spy.gate.release()
        assert read_response(longer).status == read_response(shorter).status == 200
    assert "cd" in spy.batches[1] and len(spy.batches) > 3


def test_full_queue_returns_503_and_recovers(generator):
    spy = make_spy(generator)
    with run_server(spy, max_queue=2) as client:
        queued = [block_batcher(client, spy), client.start_request({"lines": ["ab"]})]
        client.wait_for_queue(2)
        rejected = client.send_request({"lines": ["cd"]})
        assert rejected.status == 503 and rejected.headers["Retry-After"] and "--max-queue" in rejected.json["error"]
        spy.gate.release()
        assert [read_response(connection).status for connection in queued] == [200, 200]
        assert client.get_results(["cd"])[0]["text"] == "C D"


def test_disconnect_cancels_pending_lines(generator):
    spy = make_spy(generator)
    with run_server(spy) as client:
        running = client.start_request({"lines": ["block"] + ["ab"] * 20, **LARGE_OPTIONS})
        wait_until(lambda: spy.batches)
        queued = client.start_request({"lines": ["cd"], **LARGE_OPTIONS})
        client.wait_for_queue(2)
        running.close()
        queued.close()
        client.wait_for_queue(0)
        spy.gate.release()
        client.get_results(["ef"], **LARGE_OPTIONS)
    assert spy.batches[1:] == [["ef"]]


@pytest.mark.parametrize(
    ("body", "status_code", "expected_terms"),
    [
        (b"", 400, ['"lines"']),
        (b"lines=abc", 400, ['"lines"']),
        (b'["abc"]', 400, ['"lines"']),
        (b'{"lines": ["\xe9"]}', 400, ["UTF-8"]),
        (b'{"lines": ["\\ud800"]}', 400, ["JSON"]),
        pytest.param(b"[" * 100_000, 400, ["JSON"], id="nested"),
        ({"lines": "abc"}, 400, ['"lines"']),
        ({"lines": ["abc", None]}, 400, ["2", '"lines"']),
        ({"lines": [], "top-k": 3}, 400, ["top-k", "top_k"]),
        ({"lines": [], "top_k": 3}, 400, ['"top_k"', '"sample"']),
        ({"lines": [], "beam": "wide"}, 400, ['"beam"', "wide"]),
        ({"lines": [], "beam": "x" * 100_000}, 400, ['"beam"']),
        ({"lines": [], "device": "cuda"}, 400, ["device"]),
        ({"lines": [], "lexicon": "lexicon.tsv"}, 400, ['"lexicon"']),
        ({"lines": ["ab"], "prefix": "é"}, 400, ["é"]),
        ({"lines": [], "ban": ["A"] * 101}, 400, ['"ban"', "101", "100"]),
        ({"lines": [], "beam": 65}, 400, ['"beam"', "65", "--max-beam 64"]),
        ({"lines": [], "sample": True, "samples": 65}, 400, ['"samples"', "65", "--max-samples 64"]),
        ({"lines": [""] * 2001}, 413, ["2,001", "--max-lines 2,000"]),
        ({"lines": ["a" * 10_001]}, 413, ["10,001", "--max-characters 10,000"]),
        ({"lines": [], "prefix": "A" * 10_001}, 413, ['"prefix"', "10,001", "--max-characters 10,000"]),
        ({"lines": ["ab"] * 10, "beam": 64, "min_length": 4096}, 413, ["--max-work 2,000,000"]),
        ({"lines": ["a" * 2000], "attention": True}, 413, ["--max-work 2,000,000"]),
    ],
)
def test_invalid_request_returns_status_and_cause(client, body, status_code, expected_terms):
    response = client.send_request(body)
    message = response.json["error"]
    assert response.status == status_code and len(message) < 700
    assert all(term in message for term in expected_terms), message


def test_body_accepts_bom_chunking_and_maximum_size(client):
    body = '{"lines": ["abé"]}'.encode()
    variants = [b"\xef\xbb\xbf" + body + b"\r\n", iter([body[:15], body[15:]]), body.ljust(1_000_000)]
    assert [client.send_request(variant).json["results"][0]["source"] for variant in variants] == ["abé"] * 3


def test_oversized_body_returns_413(client):
    headers_only = client.start_request(b"", {"Content-Length": str(10**12)})
    chunked = client.start_request(b"%x\r\n%b\r\n" % (1_000_001, b" " * 1_000_001), {"Transfer-Encoding": "chunked"})
    complete = client.start_request(b" " * 20_000_000, {"Connection": "close"})  # as urllib sends it
    for response in map(read_response, (headers_only, chunked, complete)):
        assert response.status == 413 and "--max-body 1,000,000" in response.json["error"]


def test_cost_is_never_underestimated(generator, language_model):
    rng = random.Random(0)
    for model in (generator, s2s_cli.load(language_model, threads=1)):
        lines = ["".join(rng.choices("abc é한", k=rng.randint(0, 12))) for _ in range(20)]
        searches = [{"beam": 3, "nbest": 3, "min_length": 30}, SAMPLING_OPTIONS, {"greedy": True, "max_length": 4}]
        for options in searches + [{"attention": True, "nbest": 5, "prefix": "A B C"}] * model.backend.has_attention:
            config = SearchConfig(**options)
            exact_costs, estimated_costs = (
                get_costs(lines, config, model.inputs) for get_costs in (compute_costs, estimate_costs)
            )
            for result, exact_cost, estimated_cost in zip(model.decode(lines, config), exact_costs, estimated_costs):
                size = sum(len(output.tokens) + sum(map(len, output.attention or [])) for output in result.outputs)
                assert size <= exact_cost <= estimated_cost


def test_routing_errors_return_json(client):
    wrong_method, wrong_path = client.send_request(method="GET"), client.send_request({}, path="/translate")
    assert (wrong_method.status, wrong_method.headers["Allow"], wrong_path.status) == (405, "POST", 404)
    assert "POST /generate" in wrong_path.json["error"]


def test_trailing_slash_does_not_redirect(client):
    headers = {"Host": "models.example", "X-Forwarded-Proto": "https"}
    assert client.send_request({"lines": ["ab"]}, headers, path="/generate/").json["results"][0]["text"] == "A B"
    assert client.send_request(None, headers, "GET", "/health/").status == 200
    assert client.send_request({"lines": []}, headers, path="/generate//").status == 404


def test_middleware_rejects_foreign_hosts_and_origins(client):
    def get_status(**headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        return client.send_request({"lines": []}, headers).status

    for host in ("localhost:80", "LOCALHOST", "127.0.0.1", "[::1]:8000", "[::1]", "models.example:443"):
        assert get_status(Host=host) == get_status(Host=host, Origin=f"http://{host}") == 200
    for host in ("other.example", "localhost.other.example:8000", "127.0.0.1.other.example"):
        assert get_status(Host=host, Origin=f"http://{host}") == client.get_health({"Host": host}).status == 403
    for origin in ("https://other.example", "null", "http://127.0.0.1:1"):
        assert get_status(Origin=origin) == get_status(Origin=origin, Sec_Fetch_Site="cross-site") == 403
    assert get_status(Origin="https://models.example", Sec_Fetch_Site="same-origin") == 200  # through a proxy


def test_search_flags_set_request_defaults(generator):
    with run_server(generator, **SAMPLING_OPTIONS, prefix="B") as client:
        for request_options, effective_options in [
            ({}, SAMPLING_OPTIONS),
            ({"samples": 2}, SAMPLING_OPTIONS | {"samples": 2}),
            ({"beam": 2.0}, {"beam": 2}),
            ({"greedy": True}, {"greedy": True}),
            ({"sample": False, "nbest": 2}, {"nbest": 2}),
        ]:
            expected = generate_records(generator, ["ab"], prefix="B", **effective_options)
            assert is_json_close(client.get_results(["ab"], **request_options), expected)
        assert client.get_results(["ab"], greedy=True, prefix="")[0]["text"] == "A B"


def test_endpoint_applies_lexicon_and_min_confidence(generator):
    with run_server(generator, lexicon=write_pairs("lexicon.tsv", [("ab", "listed"), ("cd", "too")])) as client:
        assert [result["text"] for result in client.get_results(["ab", "ef"])] == ["listed", "E F"]
        (result,) = client.get_results(["xyzxyzxyz"], min_confidence=1)
        assert result["unsure"] and result["text"] == "xyzxyzxyz"


@pytest.mark.skipif(sys.platform == "win32", reason="sends signals")
@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_shutdown_finishes_accepted_requests(toy_model, signal_number):
    with run_server_process(toy_model, "--nbest", 2) as (process, client):
        body = json.dumps({"lines": WORDS}).encode()
        connection = client.start_request(body[:10], {"Content-Length": str(len(body))})
        client.wait_for_queue(1)
        process.send_signal(signal_number)
        assert b"1 request" in process.stderr.readline()
        connection.send(body[10:])
        results = read_response(connection).json["results"]
        assert [result["source"] for result in results] == WORDS and len(results[0]["outputs"]) == 2
        assert finish_process(process) == (0, "", "")


def test_startup_rejects_invalid_options(s2s, toy_model, weak_model):
    def get_error(*arguments):
        return s2s("serve", "--port", 0, *arguments, code=2).err

    with socket.create_server(("127.0.0.1", 0)) as bound_socket:
        port = bound_socket.getsockname()[1]
        assert f"--port {port}" in s2s("serve", toy_model, "--port", port, code=2).err
    assert "--host" in get_error(toy_model, "--host", "")
    assert "--max-beam 64" in get_error(toy_model, "--beam", 100)
    assert "attention" in get_error(weak_model, "--attention")
    assert "missing.tsv" in get_error(toy_model, "--lexicon", "missing.tsv")


def test_startup_names_missing_packages(toy_model):
    disable_imports = "import sys; sys.modules.update(starlette=None, uvicorn=None, torch=None)"
    command = [sys.executable, "-c", f"{disable_imports}; from s2s_cli.cli.main import main; main()"]
    assert "--max-queue" in finish_process(start_process("serve", "--help", command=command))[1]
    exit_code, _, stderr = finish_process(start_process("serve", toy_model, command=command))
    assert exit_code == 2 and "pip install starlette uvicorn" in stderr
