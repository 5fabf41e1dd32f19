"""`trunkline generate` and `trunkline bench --model`, on a small model in a folder."""

import json
from importlib.metadata import version

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

import trunkline as tl
from models import VOCABULARY, small
from trunkline import _pretrained
from trunkline.bench import generation
from trunkline.bench import model as model_bench
from trunkline.cli import main
from trunkline.integrations import _versions
from trunkline.integrations.transformers._model import PackedModel

ENDS = list(range(1, 97, 9))
DOCUMENT = " ".join(f"w{10 + i}" for i in range(48))
QUESTIONS = ["w3 w4", "w5", "w6 w7 w8", "w9 w3", "w70"]


@pytest.fixture(scope="module")
def model():
    return small("qwen3", eos_token_id=ENDS, max_position_embeddings=200)


@pytest.fixture(scope="module")
def tokenizer():
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w2"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "w90 {{ messages[0].content }} w92"
    return PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template)


@pytest.fixture(scope="module")
def folder(model, tokenizer, tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    model.save_pretrained(path)
    tokenizer.save_pretrained(path)
    return path


@pytest.fixture
def run(folder, tmp_path, monkeypatch, capsys):
    """Returns the status, and what was printed."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "doc.txt").write_text(DOCUMENT)
    (tmp_path / "q.txt").write_text("\n".join(QUESTIONS))

    def call(command):
        name, *options = command.split()
        status = main([name, "--model", str(folder), "--device", "cpu", *options])
        return status, *capsys.readouterr()

    return call


@pytest.fixture
def answers(run):
    def call(options=""):
        files = "--prefix-file doc.txt --prompts q.txt"
        status, out, err = run(f"generate {files} --max-new-tokens 6 {options}")
        assert status == 0
        assert "100%" in err.splitlines()[-1]
        return [json.loads(line) for line in out.splitlines()]

    return call


@pytest.mark.parametrize(
    ("options", "form", "reasons"),
    [("", "w90 {} w92", {"length"}), ("--raw", "{}", {"length", "stop"})],
)
def test_answers_are_the_models_own(options, form, reasons, answers, model, tokenizer):
    records = answers(f"--batch-size 3 {options}")
    assert {record["finish_reason"] for record in records} == reasons
    for line, (question, record) in enumerate(zip(QUESTIONS, records, strict=True), 1):
        ids = tokenizer(form.format(f"{DOCUMENT} {question}"), return_tensors="pt").input_ids
        new = model.generate(ids, max_new_tokens=6)[0, ids.shape[1] :].tolist()
        kept = [token for token in new if token not in ENDS]
        assert record == {
            "line": line,
            "prompt": question,
            "sample": 0,
            "text": tokenizer.decode(kept),
            "tokens": len(kept),
            "finish_reason": "length" if kept == new else "stop",
        }


def test_the_document_is_prefilled_once_for_all_batches(answers, monkeypatch):
    prefills, logits = [], PackedModel.logits

    def count(self, tokens, positions, attend, keep=None):
        prefills.extend([] if keep is None else [len(tokens)])
        return logits(self, tokens, positions, attend, keep)

    monkeypatch.setattr(PackedModel, "logits", count)
    answers("--raw --batch-size 2")
    assert prefills == [48 + 3, 5, 1]


def test_samples_differ_and_follow_the_seed(answers):
    records = answers("-n 3 --batch-size 4")
    assert [(r["line"], r["sample"]) for r in records] == [(i // 3 + 1, i % 3) for i in range(15)]
    assert len({record["text"] for record in records}) > len(QUESTIONS)
    assert records == answers("-n 3 --batch-size 4") != answers("-n 3 --batch-size 4 --seed 1")


def test_files_as_people_save_them(answers, tmp_path):
    expected = answers()
    for record in expected:
        record["line"] *= 2
    (tmp_path / "doc.txt").write_bytes(f"\ufeff{DOCUMENT}\r\n".encode())
    (tmp_path / "q.txt").write_bytes(("\ufeff\r\n" + " \r\n\t\r".join(QUESTIONS) + "\n\n").encode())
    assert answers() == expected


ERRORS = {
    "generate": "--prompts",
    "generate --prompts missing.txt": "cannot read missing.txt",
    "generate --prompts empty.txt": "empty.txt has no questions",
    "generate --prompts wide.txt": "wide.txt, line 1: not UTF-8",
    "generate --prompts q.txt --prefix-file empty.txt": "empty.txt is empty",
    "generate --prompts q.txt -n 0": "-n",
    "generate --prompts q.txt -n 2 --temperature 0": "2 equal answers",
    "generate --prompts q.txt --temperature nan": "such as 0.7",
    "generate --prompts q.txt --device cuda:99": "cuda:99 is not a GPU",
    "generate --prompts q.txt --model .": "cannot load the model .",
    "generate --prompts q.txt --prefix-file doc.txt --max-new-tokens 148": (
        "line 3: the prompt has 53 tokens"
    ),
    "bench --model .": "cannot load the model .",
    "bench": "takes 200 tokens, and this run needs 4,151",
    "bench cpu-short": "no scenario is named 'cpu-short'",
    "bench --suite cpu": "cannot be combined",
    "bench --page-size 4": "--page-size cannot be combined with --model",
    "bench --new-tokens 1": "2 or more",
}


@pytest.mark.parametrize("command", ERRORS)
def test_errors(command, run, tmp_path):
    (tmp_path / "empty.txt").write_text(" \n\n")
    (tmp_path / "wide.txt").write_text("w3", encoding="utf-16")
    status, out, err = run(command)
    assert (status, out) == (2, "")
    assert ERRORS[command] in err.splitlines()[-1]


def test_a_refused_model_gets_one_line(run, tokenizer, tmp_path):
    small("mamba").save_pretrained(tmp_path / "mamba")
    tokenizer.save_pretrained(tmp_path / "mamba")
    for command in ("generate --prompts q.txt", "bench single"):
        status, _, err = run(f"{command} --model mamba")
        assert status == 2
        assert "does not support MambaForCausalLM" in err.splitlines()[-1]


@pytest.mark.parametrize("installed", [lambda _: "5.9.0", lambda _: version("no-such-package")])
def test_without_a_recent_transformers(installed, run, monkeypatch):
    monkeypatch.setattr(_versions, "version", installed)
    for command in ("generate --prompts q.txt", "bench"):
        status, _, err = run(command)
        assert status == 2
        assert "pip install 'trunkline[transformers]'" in err


SMALL_RUN = "--prefix-tokens 64 --requests 3 --new-tokens 9 --json out.json"


def test_bench_counts_each_ways_memory(run, tmp_path):
    status, out, _ = run(f"bench {SMALL_RUN} --rounds 2")
    assert status == 0
    assert "its own weights" in out
    assert "The scores agree" in out
    scenarios = {s["name"]: s for s in json.loads((tmp_path / "out.json").read_text())["scenarios"]}
    three, two = ["trunkline", "prefix once", "stock"], ["trunkline", "stock"]
    assert [list(each["figures"]) for each in scenarios.values()] == [three] * 3 + [two] * 2
    token_bytes, questions = 2 * 2 * (16 + 16) * 4, scenarios["doc-qa"]
    assert questions["distinct_kv_bytes"] == (64 + 3 * 32) * token_bytes
    tokens = [figures["kv_bytes"] / token_bytes for figures in questions["figures"].values()]
    assert tokens == [64 + 3 * 32, 3 * 96, 3 * 96]


@pytest.mark.parametrize("scenario", ["doc-qa", "best-of-n", "beams"])
def test_the_fair_baseline_generates_what_stock_does(scenario):
    model = small("qwen3")
    job = generation.make_job(scenario, model, 20, 3, 12)
    options = {"attention_mask": torch.ones_like(job.prompts), "max_new_tokens": 12}
    results = []
    for way in (generation.with_prefix_once, generation.with_stock):
        torch.manual_seed(0)
        results.append(way(model, job, job.search | options | {"return_dict_in_generate": True}))
    assert torch.equal(results[0][0].sequences, results[1][0].sequences)


def test_bench_finds_a_wrong_decode_step(run, monkeypatch):
    right = tl.Plan.run

    def wrong(plan, *arrays, **options):
        return right(plan, *arrays, **options | ({"scale": 0.1} if "k" in options else {}))

    monkeypatch.setattr(tl.Plan, "run", wrong)
    status, out, _ = run(f"bench doc-qa {SMALL_RUN}")
    assert status == 1
    assert "doc-qa: trunkline is WRONG" in out


def test_bench_says_what_it_left_out_or_made_up(run, monkeypatch):
    monkeypatch.setattr(model_bench, "MEMORY_SHARE", 0)
    status, out, _ = run(f"bench doc-qa {SMALL_RUN} --random-weights")
    assert status == 0
    assert "RANDOM weights" in out
    assert "prefix once is left out: its 147.5 kB of KV do not fit" in out


def test_the_packaged_architecture_has_the_published_size():
    config = _pretrained.load_config("Qwen/Qwen3-4B", prefer_packaged=True)
    with torch.device("meta"):
        assert round(AutoModelForCausalLM.from_config(config).num_parameters() / 1e9, 1) == 4.0
