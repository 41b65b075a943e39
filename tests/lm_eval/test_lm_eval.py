"""lm-eval's `local-completions` over `--http`, beside its `hf` back end on the same model."""

import json

import lm_eval
import pytest
from lm_eval.tasks import TaskManager

from ..worker.http.servers import serving_http

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FACTS = [
    ("The capital of France is", ["Paris", "Rome", "a café"]),
    ("Two plus two equals", ["four", "five", "twenty-two"]),
    ("Water freezes and turns into", ["ice", "steam", "a kettle"]),
    ("The opposite of hot is", ["cold", "warm", "naïve"]),
    ("The largest planet is", ["Jupiter", "Mars", "the Moon"]),
    ("A week has seven", ["days", "months", "日"]),
]
TASKS = {
    "generation": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[0]}}",
        "generation_kwargs": {"until": [".", "\n"], "max_gen_toks": 10, "do_sample": False},
        "filter_list": [
            {
                "name": "first word",
                "filter": [
                    {"function": "regex", "regex_pattern": r"(\w+)"},
                    {"function": "take_first"},
                ],
            }
        ],
        "metric_list": [{"metric": "exact_match"}],
    },
    "likelihood": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    },
}


@pytest.fixture(scope="module")
def ours_and_theirs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    rows = [json.dumps({"question": question, "choices": choices}) for question, choices in FACTS]
    (folder / "facts.jsonl").write_text("\n".join(rows))
    shared = {
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": {"test": f"{folder}/facts.jsonl"},
            "cache_dir": str(folder),
        },
        "test_split": "test",
        "doc_to_text": "question",
    }
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, **shared, **task}))

    def evaluate(back_end, **arguments):
        tasks = TaskManager(include_path=str(folder), include_defaults=False)
        return lm_eval.simple_evaluate(
            back_end, arguments, list(TASKS), batch_size=3, device="cpu", task_manager=tasks
        )

    with serving_http("serve", MODEL, "--device", "cpu", "--kv-blocks", 64, bind=False) as server:
        ours = evaluate("local-completions", model=MODEL, base_url=f"{server.url}/completions")
    return ours, evaluate("hf", pretrained=MODEL, dtype="float32")


def responses(run, task):
    samples = sorted(run["samples"][task], key=lambda sample: sample["doc_id"])
    return [response[0] for sample in samples for response in sample["resps"]]


def test_a_generation_task_gives_the_same_texts_and_score(ours_and_theirs):
    ours, theirs = ours_and_theirs
    assert responses(ours, "generation") == responses(theirs, "generation")
    assert ours["results"]["generation"] == theirs["results"]["generation"]
    assert ours["results"]["generation"]["exact_match,first word"] > 0


def test_a_log_likelihood_task_gives_the_same_likelihoods_and_score(ours_and_theirs):
    ours, theirs = ours_and_theirs
    our_sums, our_greedy = zip(*responses(ours, "likelihood"), strict=True)
    their_sums, their_greedy = zip(*responses(theirs, "likelihood"), strict=True)
    assert our_sums == pytest.approx(their_sums, abs=1e-3)
    assert our_greedy == their_greedy and set(our_greedy) == {True, False}
    assert ours["results"]["likelihood"] == theirs["results"]["likelihood"]
