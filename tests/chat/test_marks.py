"""The marks, parts and options that other tools put into conversations."""

import json

import pytest

from tests.chat.test_targets import marked
from tests.helpers import chats
from tests.helpers.launch import INPUTS, lines, results, script
from utils_clm import ClmDataArguments
from utils_clm.chat.layouts import Conversations, find_layout
from utils_common import UserError
from utils_common.data.account import Account
from utils_common.data.sources import file_source, layout_of
from utils_common.data.text_files import BadRows

JANUARY = "<s>user\nName a cold month.<eot>\n<s>assistant\n«January.<eot>»"


def corpus_of(path, **flags):
    data_args = ClmDataArguments(**flags)
    source = file_source(path, layout_of(data_args))
    return Conversations(
        source, find_layout(next(source.rows((), BadRows())), data_args, None, False), False, False
    )


def texts(path, template=chats.PLAIN, **flags):
    rows = (row.cells for row in corpus_of(path, **flags).rows(BadRows()))
    return [text for row in rows for text in marked(row["messages"], chats.tokenizer(template), row["tools"])]


def written(folder, *rows):
    (folder / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "a.jsonl"


def test_a_marked_turn_is_no_target(tmp_path):
    path = INPUTS / "chat/marked_turns.jsonl"
    assert [text.partition("«")[2] for text in texts(path)] == ["No, it has eight.<eot>»"] * 3
    assert [text.count("«") for text in texts(path, ignore_marks=["loss"])] == [1, 2, 1]
    messages = chats.talk("a", "b")
    messages[1]["loss_weight"] = 0.5
    with pytest.raises(UserError, match="line 1: .*loss_weight.*--ignore_marks loss_weight"):
        texts(written(tmp_path, {"messages": messages}))


def test_an_answer_rated_as_bad_is_left_out_and_counted():
    corpus = corpus_of(INPUTS / "chat/rated.jsonl")
    corpus.survey(account := Account(corpus.source, BadRows()))
    assert texts(INPUTS / "chat/rated.jsonl") == [JANUARY] and "1 rows are left out" in account.summary()[0]


ASKED, SAID = chats.talk("Name a cold month.", "January.")


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": ASKED["content"], "chosen": SAID["content"]},
        {"prompt": [ASKED], "chosen": [SAID]},
        {"chosen": [ASKED, SAID]},
        {"conversations": [ASKED], "chosen": SAID},
    ],
)
def test_pairs_are_refused_and_the_advice_works(tmp_path, row):
    path = written(tmp_path, row | {"rejected": row["chosen"]})
    with pytest.raises(UserError, match="--completion_column_name chosen"):
        texts(path)
    assert texts(path, completion_column_name="chosen") == [JANUARY]


def test_parts_and_system_columns(tmp_path):
    said = [one | {"content": [{"type": "text", "value": one["content"]}]} for one in (ASKED, SAID)]
    valued = written(tmp_path, {"messages": said, "system_prompt": "Be brief."})
    for path in (INPUTS / "chat/untyped_parts.jsonl", INPUTS / "chat/system_prompt.csv", valued):
        assert texts(path) == [f"<s>system\nBe brief.<eot>\n{JANUARY}"]


def test_arrows_nulls_in_a_json_file_are_dropped_and_a_users_own_stay(tmp_path):
    def row(arguments, **properties):
        call = {"role": "assistant", "content": "", "tool_calls": [{"name": "tide", "arguments": arguments}]}
        return {
            "messages": [ASKED, call],
            "tools": [{"name": "tide", "parameters": {"properties": properties}}],
        }

    kind, port = {"type": "string"}, {"port": "Leith"}
    rows = (
        row(port, port=kind),
        row(port | {"day": None}, port=kind, day=None),
        row({"port": None}, port=kind),
    )
    clean, from_arrow, own = texts(written(tmp_path, *rows), chats.WITH_TOOLS)
    assert from_arrow == clean and '{"port": null}' in own


def test_template_options_from_a_column_or_a_flag(tmp_path):
    empty = "<think></think>"
    template = chats.PLAIN.replace(
        "{{ m.content }}", f"{{{{ '{empty}' if m.role != 'user' }}}}{{{{ m.content }}}}"
    )
    template += f"{{{{ '{empty}' if add_generation_prompt and enable_thinking is false }}}}"
    base = chats.save(tmp_path / "m", template=template)
    command = f"--model_name_or_path {base} --do_eval --output_dir {tmp_path}/o"
    plain, tokenizer = written(tmp_path, {"messages": [ASKED, SAID]}), chats.tokenizer()
    for given in (
        INPUTS / "chat/template_options.jsonl",
        f"""{plain} --chat_template_kwargs '{{"enable_thinking": false}}'""",
    ):
        script("clm", f"{command} --validation_file {given}").ok()
        assert results(tmp_path / "o")["eval_tokens"] == len(
            tokenizer.encode("January.<eot>", add_special_tokens=False)
        )
    script(
        "clm", f"""{command} --validation_file {plain} --chat_template_kwargs '{{"effort": 0}}'"""
    ).refused("has no effort")


def test_an_answer_of_special_tokens_comes_out_of_generation(tmp_path):
    base, tokenizer = chats.save(tmp_path / "m"), chats.tokenizer()
    tokenizer.add_tokens(["<yes>"], special_tokens=True)
    tokenizer.save_pretrained(base)
    path = written(tmp_path, {"messages": chats.talk("Is it?", "<yes>")})
    command = (
        f"--model_name_or_path {base} --train_file {path} --validation_file {path} --output_dir {tmp_path}/o"
    )
    script(
        "clm", f"{command} --do_train --do_eval --predict_with_generate --max_steps 30 --learning_rate 0.02"
    ).ok()
    assert lines(tmp_path / "o/eval_predictions.jsonl")[0]["generation"] == "<yes>"
    assert results(tmp_path / "o")["eval_exact_match"] == 1


def test_a_rating_of_0_an_image_and_a_tools_own_list(tmp_path):
    rows = [{"messages": [ASKED, SAID], "label": number} for number in (1, 0)]
    with pytest.raises(UserError, match="line 2: .*--drop_rejected_rows"):
        texts(written(tmp_path, *rows))
    assert texts(written(tmp_path, *rows), drop_rejected_rows=True) == [JANUARY]
    for asked in (ASKED | {"images": ["a.png"]}, ASKED | {"content": [{"text": "Look.", "image": "a.png"}]}):
        with pytest.raises(UserError, match="image"):
            texts(written(tmp_path, {"messages": [asked, SAID]}))
    chosen = [SAID, {"role": "tool", "content": [{"text": "a"}]}, SAID]
    (text,) = texts(written(tmp_path, {"prompt": [ASKED], "chosen": chosen}), completion_column_name="chosen")
    assert text.startswith(JANUARY) and '[{"text": "a"}]' in text
