"""Preprocessing does no more work, and keeps no more, than it must. Speed itself is in the benchmarks."""

import random
from functools import partial

import datasets
import pytest

import utils_glue
from tests.helpers import chats, faults, tiny
from tests.helpers.launch import SAMPLES, edited, read, script, slow, weight_gap
from utils_common import Cache
from utils_common.batching import streams
from utils_common.cache import BYTES_A_BATCH
from utils_common.flags import DataArguments, ModelArguments

pytestmark = pytest.mark.cpu


def batch_sizes(batch):
    return {"rows": [len(batch["text"])], "characters": [sum(map(len, batch["text"]))]}


def test_a_batch_is_bounded_by_its_text(tmp_path):
    table = datasets.Dataset.from_dict({"text": ["a" * 50_000] * 30 + ["a" * 300_000] + ["a"] * 1500})
    sizes = Cache(ModelArguments(cache_dir=tmp_path), DataArguments()).map(batch_sizes, table)
    assert sum(sizes["rows"]) == len(table) and len(sizes) < 15
    assert all(size["characters"] <= BYTES_A_BATCH or size["rows"] == 1 for size in sizes)


@pytest.mark.parametrize("make", [tiny.wordpiece, tiny.byte_level, tiny.sentencepiece])
def test_a_long_row_is_cut_before_it_is_tokenised_and_gives_the_same_tokens(make):
    tokenizer, chance = make(), random.Random(0)
    texts = [
        " " * chance.choice([0, 0, 300]) + tiny.TEXT[: chance.choice([9, 300, 500, 900, 1300])]
        for _ in range(24)
    ]
    for columns in ([texts], [texts[:12], texts[12:]]):
        short = utils_glue.shortened(columns, tokenizer, 17)
        assert sum(map(len, short[0])) < sum(map(len, columns[0]))
        assert (
            tokenizer(*short, truncation=True, max_length=17).data
            == tokenizer(*columns, truncation=True, max_length=17).data
        )


def test_a_sample_stores_its_own_rows_and_still_knows_every_label(flags, tmp_path):
    (tmp_path / "a.csv").write_text("text,label\n" + "a real joy,a\nawful,b\n" * 20_000 + "so so,c\n")
    command = "--train_file a.csv --do_train --max_steps 1 --max_train_samples 10"
    command += " --cache_dir cache --output_dir out"
    script("glue", f"{flags('glue')} {command}", cwd=tmp_path).ok()
    assert list(read(tmp_path / "out/config.json")["label2id"]) == ["a", "b", "c"]
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.arrow")) < 20_000


def test_only_a_texts_blocks_are_kept(flags, tmp_path):
    command = f"--do_train --max_steps 1 --cache_dir {tmp_path}/cache --output_dir {tmp_path}/out"
    script("clm", f"{flags('clm')} {command}").ok()
    tokens = len(tiny.byte_level().encode((SAMPLES / "logbook_train.txt").read_text()))
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.arrow")) < 7 * tokens + 3000


def small_groups(kill_at=None):
    import utils_clm.blocks

    streams.SHUFFLE_ROWS, utils_clm.blocks.PIECE_CHARACTERS = 6, 300
    if kill_at:
        faults.at_step(kill_at, faults.kill)


@pytest.mark.parametrize(("kind", "step"), [("text", 13), slow("text", 29), ("chat", 8), slow("chat", 19)])
def test_a_resumed_stream_does_not_tokenise_what_it_skips(models, tmp_path, kind, step):
    lines = (SAMPLES / "logbook_train.txt").read_text().splitlines()
    datasets.Dataset.from_dict({"text": lines}).to_json(tmp_path / "text.jsonl")
    model, data = (
        (models / "gpt2", "text.jsonl")
        if kind == "text"
        else (chats.save(tmp_path / "base"), SAMPLES / "chat_train.jsonl")
    )
    # Preprocessing that draws random numbers must come out the same too.
    noise = "    import random\n    print('tokenising')\n    {} += random.choice('abc')\n".format
    edits = (
        "    encoded = ",
        noise('batch["text"][0]') + "    encoded = ",
        "    return row\n",
        noise('row["messages"][0]["content"]') + "    return row\n",
    )
    program = edited("clm", tmp_path / "mine.py", *edits)
    command = (
        f"--model_name_or_path {model} --train_file {data} --streaming --do_train "
        f"--validation_split_percentage 0 --max_steps {step + 1} --save_steps 1 --save_total_limit 1 "
        f"--per_device_train_batch_size 2 --block_size {40 if kind == 'text' else 200} --output_dir"
    )
    whole = script(program, f"{command} whole", 2, before=small_groups, cwd=tmp_path).ok().log
    script(program, f"{command} broken", 2, before=partial(small_groups, step), cwd=tmp_path)
    resumed = script(program, f"{command} broken", 2, before=small_groups, cwd=tmp_path).ok().log
    assert "resuming from" in resumed and weight_gap(tmp_path / "whole", tmp_path / "broken") == 0
    assert 0 < resumed.count("tokenising") < 0.7 * whole.count("tokenising")


def test_a_row_of_totals_past_the_sample_is_still_found(flags, tmp_path):
    (tmp_path / "a.csv").write_text("text,label\n" + "a,0\nb,1\n" * 30 + "Total,30\n")
    job = script(
        "glue", f"{flags('glue')} --train_file a.csv --do_train --max_train_samples 10", cwd=tmp_path
    )
    job.refused("line 62", "row of totals")
