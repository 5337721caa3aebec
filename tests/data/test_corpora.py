"""Several files, globs, folders and compression: every file is read, or is named."""

import bz2
import gzip
import json
import lzma

import pyarrow as pa
import pytest

from tests.helpers.launch import lines, results, script, slow
from utils_common import UserError
from utils_common.data import text_files
from utils_common.data.csv_files import Layout
from utils_common.data.folders import files_by_split
from utils_common.data.sources import file_source
from utils_common.data.text_files import BadRows

PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}
CONTENTS = {
    "csv": b"text\ncaf\xc3\xa9\n",
    "jsonl": b'{"text": "caf\xc3\xa9"}\n',
    "json": b'[{"text": "caf\xc3\xa9"}]',
}


def texts(given):
    return [row.cells["text"] for row in file_source(given, Layout()).rows(["text"], BadRows())]


def write(folder, files):
    for name, words in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        data = "".join(json.dumps({"text": word}) + "\n" for word in words.split(",")).encode()
        (folder / name).write_bytes(PACKERS.get(name.rpartition(".")[2], bytes)(data))


@pytest.mark.parametrize("packing", PACKERS)
def test_a_compressed_file_reads_alike_and_a_cut_or_huge_one_is_refused(tmp_path, monkeypatch, packing):
    for kind, content in CONTENTS.items():
        (path := tmp_path / f"rows.{kind}.{packing}").write_bytes(PACKERS[packing](content))
        assert texts(path) == ["café"]
        path.write_bytes(path.read_bytes()[:-6])
        with pytest.raises(UserError, match=f"{path.name} cannot be read"):
            texts(path)
    monkeypatch.setattr(text_files, "MAX_ROW_CHARACTERS", 5000)
    (path := tmp_path / f"long.jsonl.{packing}").write_bytes(PACKERS[packing](b'{"text": "' + b"a" * 9000))
    with pytest.raises(UserError, match="line 1: a row may hold"):
        texts(path)


def test_paths_and_globs_give_each_file_once_in_sorted_order(tmp_path):
    write(tmp_path, {"b.jsonl": "3", "a.jsonl": "1,2", "more/c.jsonl.gz": "4", "odd[1].json": "5"})
    assert texts([f"{tmp_path}/**/*.gz", f"{tmp_path}/b.jsonl", f"{tmp_path}/?.jsonl"]) == list("1234")
    assert texts(tmp_path / "odd[1].json") == ["5"]
    with pytest.raises(UserError, match=r"There is no file .*\*.csv"):
        texts([f"{tmp_path}/*.jsonl", f"{tmp_path}/*.csv"])
    (tmp_path / "b.jsonl").write_text('{"text": "3"}\n{"text"\n')
    with pytest.raises(UserError, match="b.jsonl, line 2"):
        texts(f"{tmp_path}/*.jsonl")


@pytest.mark.parametrize("streaming", ["", slow("--streaming")])
def test_shards_score_as_one_file_and_the_log_names_each(models, tmp_path, streaming):
    write(
        tmp_path,
        {"whole.jsonl": "the sea,a lamp,wind", "s/1.jsonl.zst": "the sea,a lamp", "s/2.jsonl": "wind"},
    )
    command = f"--model_name_or_path {models}/gpt2 --do_eval {streaming} --output_dir {tmp_path}"
    script("clm", f"{command}/one --validation_file {tmp_path}/whole.jsonl").ok()
    log = script("clm", f"{command}/two --validation_file {tmp_path}/s/* --test_file later.csv").ok().log
    assert results(tmp_path / "two") == results(tmp_path / "one")
    assert f"Read 2 rows of {tmp_path}/s/1.jsonl.zst" in log and f"Read 1 rows of {tmp_path}/s/2.jsonl" in log
    assert "Not used without --do_predict: later.csv" in log


def test_predictions_from_several_files_name_their_own(models, tmp_path):
    write(tmp_path, {"a.jsonl": "good,bad", "b.jsonl": "fine"})
    files = f"--test_file {tmp_path}/b.jsonl {tmp_path}/a.jsonl"
    script(
        "glue", f"--model_name_or_path {models}/sentiment --do_predict {files} --output_dir {tmp_path}/out"
    ).ok()
    found = [
        (one["id"], one["file"][-7:], one["line"])
        for one in lines(tmp_path / "out/predict_predictions.jsonl")
    ]
    assert found == [("0", "a.jsonl", 1), ("1", "a.jsonl", 2), ("2", "b.jsonl", 1)]


def test_a_word_in_one_name_does_not_drop_the_other_files(tmp_path):
    write(tmp_path, {"wiki.jsonl": "a", "staff_training_manuals.jsonl": "b"})
    with pytest.raises(UserError, match=r"so wiki.jsonl would be left out.*--train_file"):
        files_by_split(tmp_path, None, None)


def test_a_folders_other_files_and_splits_are_named(models, tmp_path):
    write(tmp_path / "d", {"train.jsonl": "a", "dev.jsonl": "the sea", "extra.jsonl": "c", ".cache/x": "d"})
    command = (
        f"--model_name_or_path {models}/gpt2 --do_eval --dataset_name {tmp_path}/d --output_dir {tmp_path}/o"
    )
    log = script("clm", command).ok().log
    assert (
        "files that are in no split: extra.jsonl\n" in log and f"Read 1 rows of {tmp_path}/d/dev.jsonl" in log
    )
    assert f"Not used: the split train, {tmp_path}/d/train.jsonl" in log


def test_a_further_shard_in_another_layout_is_refused(models, tmp_path):
    write(tmp_path, {"a.jsonl": "the sea"})
    (tmp_path / "b.jsonl").write_text('{"text": "Why?", "completion": "So."}\n')
    command = f"--model_name_or_path {models}/gpt2 --do_train --train_file {tmp_path}/*.jsonl"
    script("clm", f"{command} --output_dir {tmp_path}/o").refused("b.jsonl", "--prompt_column_name")
