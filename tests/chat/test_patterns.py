"""--answer_pattern and --stop_strings, and each conversation's own loss."""

import json
import re

import pytest
import torch

from tests.helpers import chats, plain, tiny
from tests.helpers.launch import ROOT, lines, read, results, script, slow
from utils_clm.chat.rows import matched


def test_the_last_match_or_its_group_is_the_answer():
    assert matched(r"\d+", "3 and 4 make 7.") == "7" and matched(r"\d*", "none") is None
    assert matched(r"#### (\d+)|is (\d+)", "#### 1, so it is 25.") == "25"


def plain_row(model, tokenizer, question, answer, stop):
    prompt = tokenizer.apply_chat_template(
        chats.talk(question), add_generation_prompt=True, return_dict=False
    )
    ids, wanted = list(prompt), tokenizer.encode(f"{answer}<eot>", add_special_tokens=False)
    while len(ids) < len(prompt) + 12 and stop not in tokenizer.decode(ids[len(prompt) :]):
        if (token := int(model(torch.tensor([ids])).logits[0, -1].argmax())) in (0, wanted[-1]):
            break
        ids.append(token)
    labels = torch.tensor([[-100] * len(prompt) + wanted])
    loss = model(torch.tensor([prompt + wanted]), labels=labels).loss.item()
    return tokenizer.decode(ids[len(prompt) :]).partition(stop)[0], loss, len(wanted)


@pytest.mark.cpu
@pytest.mark.parametrize("ranks", [slow(1), 2, slow(3)])
def test_answers_and_losses_equal_a_plain_loop(tmp_path, ranks):
    base, pattern, stop = chats.save(tmp_path / "m", initializer_range=0.5), r"([a-m])[a-z]", "o"
    model, rows, expected = plain.load(base, "clm"), [], []
    for number, word in enumerate(tiny.WORDS[:14]):
        said = re.findall(pattern, plain_row(model, chats.tokenizer(), word, "", stop)[0])
        answer = f"ax, so {said[-1] if said and number % 2 else 'k'}z"
        rows.append(json.dumps({"messages": chats.talk(word, answer)}))
        text, loss, tokens = plain_row(model, chats.tokenizer(), word, answer, stop)
        right = said[-1:] == [answer[-2]]
        expected.append(
            {
                "generation": text,
                "answer": (said or [None])[-1],
                "right": right,
                "loss": loss,
                "tokens": tokens,
            }
        )
    (data := tmp_path / "a.jsonl").write_text("\n".join(rows))
    command = (
        f"--model_name_or_path {base} --validation_file {data} --test_file {data} --do_eval --do_predict "
        f"--predict_with_generate --max_new_tokens 12 --stop_strings {stop} --output_dir {tmp_path}/o"
    )
    log = script("clm", f"{command} --answer_pattern '{pattern}'", ranks).ok().log
    found = [
        {name: one[name] for name in expected[0]} for one in lines(tmp_path / "o/eval_predictions.jsonl")
    ]
    assert found == [pytest.approx(one, abs=1e-4) for one in expected]
    share, unmatched = sum(one["right"] for one in expected) / 14, sum(not one["answer"] for one in expected)
    assert 0 < share < 1 and unmatched and f"{unmatched} of 14 generations do not match" in log
    gains = json.loads(script(ROOT / "examples/compare_runs.py", "o o --json", cwd=tmp_path).ok().log)
    for phase in ("eval", "predict"):
        key, interval = f"{phase}_exact_match", read(tmp_path / f"o/{phase}_intervals.json")
        assert (
            interval[key]["low"] < results(tmp_path / "o")[key] == share < interval[key]["high"]
            and key in gains
        )
    script("clm", f"{command} --answer_pattern '#### (.*)'").refused("a.jsonl, line 1", "--answer_pattern")
