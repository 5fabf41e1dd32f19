import gzip
import json
import random
import sys

import pytest

from trunkline.bench.files import UsageError
from trunkline.bench.forest import Forest
from trunkline.bench.replay import Engine, Replay
from trunkline.bench.trace import read_trace
from trunkline.cli import main


def line(input_length, output_length, hash_ids, timestamp=0):
    return json.dumps(locals())


CLEAN = [line(1100, 4, [0, 1, 2]), line(1100, 2, [0, 1, 2]), line(600, 3, [0, 3])]
TEXT = "\n".join(CLEAN) + "\n"


@pytest.fixture
def save(tmp_path):
    def write(content, name="trace.jsonl"):
        content = "\n".join(content) if isinstance(content, list) else content
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.fixture
def replay(save):
    def run(lines, capacity=10**6, max_batch=256, block_tokens=512):
        arrivals = read_trace(save(lines), block_tokens)
        return Replay(arrivals, Engine(capacity, max_batch, block_tokens))

    return run


def lengths(batch):
    return [sum(block.tokens for block in request) for request in batch]


SAVED_AS = {
    "bom.jsonl": "\ufeff" + TEXT,
    "crlf.jsonl": TEXT.replace("\n", "\r\n"),
    "empty_lines.jsonl": "\n" + TEXT.replace("\n", "\n \n"),
    "no_last_newline.jsonl": TEXT.rstrip(),
    "float_counts.jsonl": TEXT.replace("1100", "1100.0").replace("2]", "2.0]"),
    "other_fields.jsonl": TEXT.replace("{", '{"user": "é\u2028", '),
    "bom.jsonl.gz": gzip.compress(TEXT.encode("utf-8-sig")),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_files_as_people_save_them_read_the_same(name, save):
    assert read_trace(save(SAVED_AS[name], name), 512) == read_trace(save(TEXT), 512)


MALFORMED = {
    '{"timestamp": 0,': "line 3, column 17: not valid JSON",
    "[1, 2]": "line 3: expected a JSON object",
    '{"timestamp": 0}': 'line 3: "hash_ids" is missing',
    line(-1, 1, []): 'line 3: "input_length" must be a whole number',
    line(5, "9", [0]): 'line 3: "output_length" must be a whole number of 0 or more, not "9"',
    line(5, 1.5, [0]): 'line 3: "output_length" must be a whole number',
    line(5, 1, [None]): 'line 3: "hash_ids" must be a list of integers',
    line(5, 1, [0], float("nan")): 'line 3: "timestamp" must be a number',
    line(513, 1, [0]): "line 3: 513 input tokens need 2 hash ids, not 1",
}


@pytest.mark.parametrize("text", MALFORMED)
def test_malformed_line_is_named(text, save):
    with pytest.raises(UsageError, match=MALFORMED[text]):
        read_trace(save([CLEAN[0], "", text, CLEAN[1]]), 512)


def test_no_depth_of_nesting_exhausts_the_stack(save):
    """Just under the parser's limit, a value parses and then has to be quoted."""
    limit = sys.getrecursionlimit()
    for depth in (*range(limit - 200, limit), 200_000):
        with pytest.raises(UsageError, match="line 2: "):
            read_trace(save([CLEAN[0], "[" * depth + "]" * depth]), 512)


UNREADABLE = {
    "empty.jsonl": ("\n", "holds no requests"),
    "latin1.jsonl": (TEXT.encode() + b'{"user": "\xe9"}', "line 4: not UTF-8"),
    "plain.gz": (TEXT, "Not a gzipped file"),
    "cut_short.gz": (gzip.compress(TEXT.encode())[:-12], "ended before"),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_unreadable_file_is_explained(name, save):
    content, message = UNREADABLE[name]
    with pytest.raises(UsageError, match=message):
        read_trace(save(content, name), 512)


def test_full_blocks_are_shared_and_a_partial_one_is_not(replay):
    forest = Forest(replay(CLEAN).batch_at(0))
    assert [(n.requests, n.tokens) for n in forest.nodes if n.requests > 1] == [(3, 512), (2, 512)]
    assert forest.distinct_tokens == 1024 + 77 + 77 + 89


def test_an_id_after_another_prefix_is_not_shared(replay):
    assert replay([line(1024, 1, [0, 7]), line(1024, 1, [1, 7])]).summary.shared_fraction == 0


def test_requests_wait_in_order_of_arrival(replay):
    small, large, first = line(10, 1, [2], 9), line(600, 1, [3, 4], 5), line(500, 2, [1], 0)
    run = replay([small, large, first], capacity=1024)
    assert [lengths(run.batch_at(step)) for step in range(3)] == [[501], [502], [601, 11]]


def test_sharers_fit_where_strangers_would_not(replay):
    assert replay([line(512, 1, [0])] * 3, capacity=512 + 3 * 16).summary.max_batch == 3


def test_requests_that_never_run_are_counted(replay):
    summary = replay([*CLEAN, line(5, 0, [9]), line(5, 9000, [9])], capacity=2000).summary
    assert (summary.requests, summary.too_large, summary.without_output) == (5, 1, 1)


def test_long_outputs_are_not_stepped_through_and_samples_are_even(replay):
    run = replay([line(1, 8 * 10**12, [0])], capacity=10**13)
    assert run.sample_steps(4) == [10**12, 3 * 10**12, 5 * 10**12, 7 * 10**12]
    assert replay(CLEAN).sample_steps(100) == [0, 1, 2, 3]


@pytest.mark.parametrize("seed", range(5))
def test_summary_equals_a_count_over_every_step(seed, replay):
    rng = random.Random(seed)
    inputs = [rng.randrange(200) for _ in range(60)]
    lines = [line(n, rng.randint(1, 20), rng.choices([0, 1], k=-(-n // 32))) for n in inputs]
    run = replay(lines, capacity=700, max_batch=6, block_tokens=32)
    forests = [Forest(run.batch_at(step)) for step in range(run.summary.steps)]
    sizes = [forest.requests for forest in forests]
    distinct = sum(forest.distinct_tokens for forest in forests)
    assert max(forest.pages for forest in forests) * 16 <= 700
    assert max(sizes) == run.summary.max_batch <= 6
    assert sum(sizes) == sum(json.loads(text)["output_length"] for text in lines)
    assert run.summary.mean_batch == pytest.approx(sum(sizes) / len(sizes))
    total = sum(forest.total_tokens for forest in forests)
    assert run.summary.shared_fraction == pytest.approx(1 - distinct / total)


def test_command_states_its_assumptions_and_the_gain(save, tmp_path, capsys):
    trace, target = save([*CLEAN, line(1, 10**6, [5])]), tmp_path / "out.json"
    options = ["--memory", "1MiB", "--heads", "4,1,64", "--steps", "2", "--rounds", "1"]
    assert main(["bench", "--trace", str(trace), "--json", str(target), *options]) == 0

    out, record = " ".join(capsys.readouterr().out.split()), json.loads(target.read_text())
    assert "for one layer (4,096 tokens at 4 query heads over 1 KV heads of 64)" in out
    assert "1 can never fit" in out
    assert "Every timed output matches fp64" in out
    assert f"Speed-up from sharing: {record['trace']['speedup']:.2f}x" in out
    assert [result["requests"] for result in record["results"]] == [3, 1]


def test_a_budget_that_holds_nothing_is_an_error(save, capsys):
    assert main(["bench", "--trace", str(save(TEXT)), "--memory", "1MB"]) == 2
    assert "fits in --memory 1.0 MB" in capsys.readouterr().err
