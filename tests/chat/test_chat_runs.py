"""run_clm.py on conversations: layouts, one score and one model, generation and the merged model."""

import json
import shutil
from functools import partial

import pandas
import pytest
import torch
import transformers

from tests.helpers import chats, faults, plain, zoo
from tests.helpers.launch import INPUTS, SAMPLES, edited, lines, read, results, script, slow, weight_gap
from tools.events import read_events

pytestmark = pytest.mark.cpu
CHAT = INPUTS / "chat"
SAMPLE = f"--train_file {SAMPLES}/chat_train.jsonl --validation_file {SAMPLES}/chat_dev.jsonl"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return chats.save(tmp_path_factory.mktemp("chat"), template=chats.WITH_TOOLS, initializer_range=0.3)


@pytest.fixture
def run(base, tmp_path):
    def launch(extra, ranks=1, out="out", program="clm", **options):
        common = f"--model_name_or_path {base} --output_dir {tmp_path}/{out}"
        return script(program, f"{common} {extra}", ranks, cwd=tmp_path, **options)

    return launch


def plain_scores(folder, conversations):
    """The targets' number and mean loss, one turn at a time."""
    model, tokenizer, losses = (
        plain.load(folder, "clm"),
        transformers.AutoTokenizer.from_pretrained(folder),
        [],
    )
    for messages in conversations:
        for place in (place for place, message in enumerate(messages) if message["role"] == "assistant"):
            prompt = tokenizer.apply_chat_template(messages[:place], add_generation_prompt=True)["input_ids"]
            answer = tokenizer.encode(messages[place]["content"] + "<eot>", add_special_tokens=False)
            logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
            losses += torch.nn.functional.cross_entropy(
                logits, torch.tensor(answer), reduction="none"
            ).tolist()
    return len(losses), pytest.approx(sum(losses) / len(losses), abs=1e-5)


def test_every_layout_gives_the_plain_loops_score(run, base, tmp_path):
    rows = lines(CHAT / "messages.jsonl")
    frame = pandas.DataFrame({"chat": [row["messages"] for row in rows]})
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_csv(tmp_path / "python.csv")
    frame.map(json.dumps).to_csv(tmp_path / "json.csv", index=False)
    pairs = [chats.talk(*pair) for pair in pandas.read_csv(CHAT / "pairs.csv").to_numpy()]
    (tmp_path / "own.csv").write_text((CHAT / "pairs.csv").read_text().replace("prompt,completion", "Q,A"))
    files = [f"{CHAT}/{name}" for name in ("messages.jsonl", "sharegpt.json", "parts.jsonl --streaming")]
    own = "own.csv --prompt_column_name q --completion_column_name a"
    for conversations, names in (
        ([row["messages"] for row in rows], [*files, "a.parquet", "python.csv", "json.csv"]),
        (pairs, [f"{CHAT}/pairs.csv", f"{CHAT}/alpaca.json", own]),
    ):
        expected = (len(conversations), *plain_scores(base, conversations))
        for name in names:
            log = run(f"--do_eval --validation_file {name}", ranks=1 + ("parts" in name)).ok().log
            assert (
                tuple(results(tmp_path / "out")[f"eval_{key}"] for key in ("samples", "tokens", "loss"))
                == expected
            )
            assert ("ShareGPT" in log) == ("sharegpt" in name)


def test_tools_read_alike_from_openai_sharegpt_and_arrow(run, tmp_path):
    (row,) = lines(CHAT / "tools.jsonl")
    del row["messages"][1]["tool_calls"][0]["id"]
    other = {
        "tools": [
            {
                "type": "function",
                "function": {"name": "b", "parameters": {"properties": {"x": {"type": "string"}}}},
            }
        ]
    }
    pandas.DataFrame([row, row | other]).to_parquet(tmp_path / "a.parquet")
    turns = [
        ("human", "When is high tide in Leith?"),
        ("function_call", '{"name": "tide", "arguments": {"port": "Leith"}}'),
    ]
    turns += [("observation", "14:05"), ("gpt", "At five past two.")]
    shared = {"conversations": [{"from": who, "value": text} for who, text in turns]}
    (tmp_path / "b.json").write_text(
        json.dumps([shared | {"tools": json.dumps([row["tools"][0]["function"]])}])
    )
    for name in (CHAT / "tools.jsonl", "a.parquet", "b.json"):
        log = run(f"--do_eval --validation_file {name} --max_eval_samples 1 --dry_run").ok().log
        assert '⟦CALL tide {"port": "Leith"}<eot>⟧' in log and "null" not in log and '"x"' not in log


@pytest.mark.parametrize(
    ("turn", "words"),
    [
        ({"role": "critic", "content": "a"}, "the role 'critic'"),
        ({"role": "assistant", "content": [{"type": "image_url"}]}, "image_url"),
        ({"role": "user", "content": "a"}, "no answer"),
        ({"role": "user", "content": None}, "message is empty"),
        ({"role": "assistant", "text": "a"}, "needs a `content`"),
        ({"role": "assistant", "content": "a", "weight": 0}, "no answer"),
        ({"role": "assistant", "content": "a", "thinking": "b"}, "drops the reasoning"),
    ],
)
def test_a_bad_row_is_named(run, tmp_path, turn, words):
    rows = [{"messages": chats.talk("a", "b")}, {"messages": [*chats.talk("a"), turn]}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run("--do_eval --validation_file a.jsonl").refused("a.jsonl, line 2", words)
    assert "Skipped 1 bad rows" in run("--do_eval --validation_file a.jsonl --skip_bad_rows").ok().log


def test_text_beside_a_completion_is_asked_about(run):
    command = f"--do_eval --validation_file {INPUTS}/clm/text_and_completion.jsonl"
    run(command).refused("--prompt_column_name", "--text_column_name")
    assert "prompt: text" in run(f"{command} --prompt_column_name text").ok().log
    assert "column: text" in run(f"{command} --text_column_name text").ok().log


def test_a_long_conversation_is_cut_and_counted(run, base, tmp_path):
    messages = chats.talk("a", "b", "c", "d " * 40)
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": messages}))
    log = run("--do_eval --validation_file a.jsonl --block_size 50").ok().log
    lost = plain_scores(base, [messages])[0] - results(tmp_path / "out")["eval_tokens"]
    assert lost > 0 and f"1 rows are cut to 50 tokens (--block_size), and lose {lost} targets" in log
    run("--do_eval --validation_file a.jsonl --block_size 8").refused("a.jsonl, line 1", "no answer is left")


def test_the_script_can_change_the_messages(run, base, tmp_path):
    edit = '    row["messages"][-1]["content"] = row["id"]\n    return row\n'
    run(
        f"--do_eval --validation_file {CHAT}/sharegpt.json --max_eval_samples 1",
        program=edited("clm", tmp_path / "mine.py", "    return row\n", edit),
    ).ok()
    expected = plain_scores(base, [chats.talk("Which river flows through Paris?", "c0")])
    assert results(tmp_path / "out")["eval_loss"] == expected[1]


@pytest.mark.parametrize("extra", ["", slow("--streaming")])
def test_one_score_one_model_and_an_exact_resume(run, tmp_path, extra):
    command = (
        f"{SAMPLE} {extra} --do_train --do_eval --max_steps 4 --save_steps 2 --optim sgd --learning_rate 0.1"
    )
    run(f"{command} --per_device_train_batch_size 6", out="one").ok()
    command += " --per_device_train_batch_size 1 --gradient_accumulation_steps 3"
    run(command, 2, out="two").ok()
    run(command, 2, before=partial(faults.at_step, 3, faults.kill))
    assert "resuming from" in run(command, 2).ok().log
    assert (
        weight_gap(tmp_path / "one", tmp_path / "two") < 1e-5
        and weight_gap(tmp_path / "out", tmp_path / "two") == 0
    )
    run(f"{SAMPLE} {extra} --model_name_or_path out --do_eval", 3, out="three").ok()
    assert results(tmp_path / "three") | {"epoch": 0} == results(tmp_path / "out", "eval") | {"epoch": 0}


def plain_generations(folder, prompts, most):
    model, tokenizer = plain.load(folder, "clm"), transformers.AutoTokenizer.from_pretrained(folder)
    for messages in prompts:
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        width = inputs["input_ids"].shape[1]
        room = min(most, getattr(model.config, "max_position_embeddings", 999) - width)
        new = model.generate(**inputs, max_new_tokens=room, do_sample=False, eos_token_id=[0, 400])[0, width:]
        yield tokenizer.decode(new, skip_special_tokens=True), new[-1].item() not in (0, 400)


@pytest.mark.parametrize(
    ("kind", "ways"),
    [("llama", [(1, ""), (2, ""), (3, ""), (2, "--fsdp")]), ("gpt2", [(2, "")]), ("mamba", [(2, "")])],
)
def test_generations_equal_plain_generate_on_any_number_of_ranks(run, tmp_path, kind, ways):
    folder = chats.save(tmp_path / "base", kind, initializer_range=0.3, max_position_embeddings=110)
    transformers.GenerationConfig(do_sample=True, repetition_penalty=1.3, eos_token_id=0).save_pretrained(
        folder
    )
    prompts = [*plain.TEXTS, "a " * 88]
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"prompt": text}) for text in prompts))
    expected = list(plain_generations(folder, map(chats.talk, prompts), 12))
    command = f"--model_name_or_path {folder} --do_predict --test_file a.jsonl --max_new_tokens 12"
    for ranks, extra in ways:
        run(f"{command} --per_device_eval_batch_size 3 {extra}", ranks).ok()
        assert lines(tmp_path / "out/predict_predictions.jsonl") == [
            {"id": str(number), "prompt": prompts[number], "generation": text, "cut_off": cut_off}
            for number, (text, cut_off) in enumerate(expected)
        ]


TEXT_METRIC = """
import datasets
import evaluate

class Length(evaluate.Metric):
    def _info(self):
        texts = datasets.Features(predictions=datasets.Value("string"), references=datasets.Value("string"))
        return evaluate.MetricInfo(description="", citation="", features=texts)

    def _compute(self, predictions, references):
        return {"letters": sum(map(len, predictions))}
"""


@pytest.mark.parametrize("ranks_and_flags", [(1, ""), (2, "--fsdp")])
def test_lora_teaches_a_base_model_a_template_and_the_merged_model_stops(run, tmp_path, ranks_and_flags):
    ranks, extra = ranks_and_flags
    plain_base = zoo.save(tmp_path / "base", "llama", "clm")
    (tmp_path / "mine.jinja").write_text(chats.PLAIN)
    (tmp_path / "length.py").write_text(TEXT_METRIC)
    (tmp_path / "a.csv").write_text("prompt,completion\nsea,calm\nwind,light\n")
    command = (
        f"--model_name_or_path {plain_base} --chat_template mine.jinja --use_peft --merge_adapter {extra} "
        "--train_file a.csv --validation_file a.csv --test_file a.csv --do_train --do_eval --do_predict "
        "--max_steps 40 --learning_rate 0.02 --eval_strategy steps --eval_steps 20 --metric length.py "
        "--predict_with_generate --max_new_tokens 8 --metric_for_best_model exact_match"
    )
    run(command, ranks).ok()
    scores, out = results(tmp_path / "out"), tmp_path / "out"
    assert (scores["eval_exact_match"], scores["predict_exact_match"], scores["eval_letters"]) == (1, 1, 9)
    expected = {"id": "0", "prompt": "sea", "generation": "calm", "reference": "calm", "cut_off": False}
    assert lines(out / "predict_predictions.jsonl")[0] == expected
    assert lines(out / "eval_predictions.jsonl")[0].items() > expected.items()
    assert [step for step, _ in read_events(out)["eval/exact_match"]] == [20, 40]
    assert any(b"eval/generations" in path.read_bytes() for path in out.glob("runs/train/*"))
    assert read(out / "adapter_config.json")["trainable_token_indices"]["model.embed_tokens"] == [1, 400]
    served = transformers.pipeline("text-generation", out / "merged")(chats.talk("wind"), do_sample=False)
    assert served[0]["generated_text"][-1]["content"] == "light"


@pytest.mark.parametrize(("kind", "task"), [("bert", "glue"), slow("bert", "qa"), slow("gpt2", "clm")])
def test_a_merged_model_scores_as_its_adapter_does(tmp_path, kind, task):
    base, data = zoo.save(tmp_path / "base", kind, task), plain.write_data(tmp_path / "a.jsonl", task)
    command = f"{data} --do_eval --merge_adapter --output_dir {tmp_path}"
    script(task, f"--model_name_or_path {base} {command}/none").refused("--use_peft")
    script(task, f"--model_name_or_path {base} {plain.STEPS} --use_peft {command}/out", 2).ok()
    script(task, f"--model_name_or_path {tmp_path}/out {command}/later").ok()
    assert weight_gap(tmp_path / "out/merged", tmp_path / "later/merged") == 0
    loss = plain.loss(plain.load(tmp_path / "out/merged", task), base, task).item()
    assert results(tmp_path / "out")["eval_loss"] == pytest.approx(loss, abs=1e-5)
    script(
        task,
        f"--model_name_or_path {base} {plain.STEPS} {data} --overwrite_output_dir --output_dir "
        f"{tmp_path}/out",
    ).ok()
    assert not list((tmp_path / "out").rglob("merged"))


@pytest.mark.parametrize(
    ("row", "extra", "prompt", "reference"),
    [
        (
            {"instruction": "a", "context": "b", "response": "c"},
            "--completion_column_name response",
            "a\n\nb",
            "c",
        ),
        ({"prompt": "a", "completion": chats.talk("a", "b")}, "", "a", "b"),
        ({"prompt": "a", "completion": '[{"role": "user"}]'}, "", "a", '[{"role": "user"}]'),
        (
            {"messages": [*chats.talk("a", "b", "c"), {"role": "assistant", "content": "d", "weight": 0}]},
            "",
            "a",
            "b",
        ),
    ],
)
def test_the_prompt_and_the_reference_of_a_row(run, tmp_path, row, extra, prompt, reference):
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    run(f"--do_eval --validation_file a.jsonl --predict_with_generate --max_new_tokens 1 {extra}").ok()
    (line,) = lines(tmp_path / "out/eval_predictions.jsonl")
    assert (line["prompt"], line["reference"]) == (prompt, reference)


def test_a_models_own_stop_strings_end_a_text_and_its_other_searches_are_not_used(run, base, tmp_path):
    predict = f"--test_file {SAMPLES}/chat_dev.jsonl --do_predict --max_new_tokens 12"
    run(predict).ok()
    whole = [row["generation"] for row in lines(tmp_path / "out/predict_predictions.jsonl")]
    stop, settings = whole[0][3:5], shutil.copytree(base, tmp_path / "own") / "generation_config.json"
    own = {
        "stop_strings": stop,
        "penalty_alpha": 0.6,
        "top_k": 4,
        "dola_layers": "low",
        "force_words_ids": [[9]],
    }
    settings.write_text(json.dumps(read(settings) | own))
    run(f"{predict} --model_name_or_path own", out="cut").ok()
    cut = [row["generation"] for row in lines(tmp_path / "cut/predict_predictions.jsonl")]
    assert cut == [text.partition(stop)[0].strip() for text in whole] != whole
