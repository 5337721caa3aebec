"""The cache follows content, settings and code, and is built once for each disk."""

import os
import re
import shutil
from functools import partial

import pytest
from filelock import FileLock

from tests.helpers import faults
from tests.helpers.launch import SAMPLES, edited, results, script, script_path, slow, weight_gap
from tests.helpers.watch import count_tokenising
from utils_common.user_code import modules_behind


def tokenisings(tmp_path, name, command, ranks=2, **options):
    """The ranks that tokenised, once for each time that they did."""
    diary = tmp_path / "diary"
    diary.write_text("")
    command = (
        f"--cache_dir {tmp_path}/cache --do_eval --allow_random_head --output_dir {tmp_path}/out {command}"
    )
    script(name, command, ranks, before=partial(count_tokenising, diary), **options).ok()
    return diary.read_text().split()


@pytest.mark.parametrize("task", ["glue", slow("qa"), "clm"])
def test_a_second_run_tokenises_nothing(flags, tmp_path, task):
    command = f"{flags(task)} --do_train --max_steps 1 --overwrite_output_dir"
    assert tokenisings(tmp_path, task, command) == ["0", "0"]
    assert tokenisings(tmp_path, task, command) == []


@pytest.mark.cpu
def test_content_settings_and_code_each_count(flags, tmp_path):
    data, copy, helper = tmp_path / "dev.csv", tmp_path / "my_glue.py", tmp_path / "helper.py"
    shutil.copy(SAMPLES / "reviews_dev.csv", data)
    helper.write_text("def clean(texts):\n    return texts\n")
    source = script_path("glue").read_text().replace('[batch["text"]] if', '[clean(batch["text"])] if')
    copy.write_text(f"import sys\nsys.path.insert(0, {str(tmp_path)!r})\nfrom helper import clean\n{source}")
    losses = []

    def run(extra=""):
        count = len(tokenisings(tmp_path, copy, f"{flags('glue')} --validation_file {data} {extra}"))
        losses.append(results(tmp_path / "out")["eval_loss"])
        return count

    assert run() == 1
    os.utime(data)
    assert run() == 0
    stamp = data.stat()
    data.write_text(data.read_text().replace("kettle", "camera"))  # the same size
    os.utime(data, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert run() == 1
    assert run("--max_seq_length 6") == 1
    helper.write_text("def clean(texts):\n    return [text[::-1] for text in texts]\n")
    assert run() == 1
    assert len(set(losses)) == 4


@pytest.mark.cpu
@pytest.mark.parametrize(("node", "builders"), [("{node}", ["0", "2"]), slow("0", ["0"])])
def test_overwrite_cache_builds_once_for_each_disk(flags, tmp_path, node, builders):
    command = f"{flags('glue')} --cache_dir {tmp_path}/cache{node} --overwrite_cache"
    for _ in ("cold", "warm"):
        assert tokenisings(tmp_path, "glue", command, ranks=4, nodes=2) == builders


PROGRAM = """
import functools, sys
import datasets
sys.path.insert(0, sys.argv[1])
import helper
from utils_common import Cache
from utils_common.flags import DataArguments, ModelArguments

PROMPT = open(f"{sys.argv[1]}/prompt").read()

def joined(batch, prompt):
    return {"text": [prompt + text for text in batch["text"]]}

def imports_late(batch):
    import late
    return joined(batch, late.PROMPT)

def unpicklable(batch, things=(n for n in "a")):
    return joined(batch, PROMPT)

cache = Cache(ModelArguments(cache_dir=sys.argv[1]), DataArguments())
table = datasets.Dataset.from_dict({"text": ["!"]})
for function in (
    lambda batch: joined(batch, PROMPT),
    lambda batch: joined(batch, PROMPT.upper()),
    functools.partial(joined, prompt=PROMPT),
    helper.prompted,
    lambda batch: helper.prompted(batch),
    imports_late,
    unpicklable,
):
    print("got", cache.map(function, table)[0]["text"])
"""


def test_the_cache_sees_globals_lambdas_partials_and_helpers(tmp_path):
    (tmp_path / "mine.py").write_text(PROGRAM)
    (tmp_path / "helper.py").write_text(
        f"PROMPT = open('{tmp_path}/prompt').read()\nprompted = lambda batch: {{'text': [PROMPT + '!']}}"
    )
    for prompt in ("a", "bb"):
        (tmp_path / "prompt").write_text(prompt)
        (tmp_path / "late.py").write_text(f"PROMPT = {prompt!r}")
        log = script(tmp_path / "mine.py", str(tmp_path)).ok().log
        assert re.findall(r"got (.*)!", log) == [prompt, prompt.upper(), *[prompt] * 5]


@pytest.mark.parametrize("name", ["rows.arrow", "about.json"])
@pytest.mark.cpu
def test_a_damaged_entry_is_made_again_and_abandoned_ones_are_cleared(flags, tmp_path, name):
    assert tokenisings(tmp_path, "clm", flags("clm")) == ["0"]
    first, cache = results(tmp_path / "out"), tmp_path / "cache/everyrank"
    for path in cache.glob(f"*/{name}"):
        faults.flip_a_bit(path, path.stat().st_size // 2)
    for folder in (cache / ".partial-dead", cache / ".partial-busy", tmp_path / "out/.partial-dead"):
        folder.mkdir()
    with FileLock(cache / "locks/busy"):
        assert tokenisings(tmp_path, "clm", flags("clm")) == ["0"]
    assert results(tmp_path / "out") == first
    assert [path.name for path in tmp_path.rglob(".partial-*")] == [".partial-busy"]


HOLDERS = """
def read():
    return open(__file__.replace("helper.py", "prompt")).read()

class Settings:
    PROMPT = read()

def closing_over(prompt):
    return lambda batch: {"text": [prompt + "!"]}
"""


@pytest.mark.parametrize(
    "function",
    [
        "lambda batch: {'text': [Settings.PROMPT + '!']}",
        "lambda batch, prompt=read(): {'text': [prompt + '!']}",
        "closing_over(read())",
    ],
)
def test_the_cache_sees_what_a_helpers_classes_and_functions_hold(tmp_path, function):
    (tmp_path / "mine.py").write_text(PROGRAM)
    (tmp_path / "late.py").write_text("PROMPT = ''")
    holders = HOLDERS if "Settings" in function else HOLDERS.replace("PROMPT = read()", "pass")
    (tmp_path / "helper.py").write_text(f"{holders}\nprompted = {function}")
    for prompt in ("a", "bb"):
        (tmp_path / "prompt").write_text(prompt)
        assert re.findall(r"got (.*)!", script(tmp_path / "mine.py", str(tmp_path)).ok().log)[3] == prompt


def test_a_library_in_a_folder_of_its_own_is_not_the_users_code(tmp_path, monkeypatch):
    """As `pip install --target` leaves it. Its state would make each run's key another, or fail to pickle."""
    for name in ("fetched/__init__.py", "fetched/part.py", "fetched-1.dist-info/RECORD", "beside_it.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("import fetched.part")
    (tmp_path / "fetched-1.dist-info/RECORD").write_text("fetched/__init__.py,,\nfetched/part.py,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert list(modules_behind(["beside_it"])) == ["beside_it"]


DERIVED = {
    "map": ".map(lambda row: {'labels': 1 - row['labels']})",
    "filter": ".filter(lambda row: len(row['input_ids']) > 9)",
    "shuffle": ".shuffle(seed=1)",
}


def copy_that_derives(path, call):
    line = "        model = task.load_model"
    return edited("glue", path, line, f"        features['train'] = features['train']{call}\n{line}")


@pytest.mark.cpu
@pytest.mark.parametrize("how", DERIVED)
def test_what_a_copy_derives_from_a_table_stays_out_of_that_table(flags, tmp_path, how):
    mine = copy_that_derives(tmp_path / "mine.py", DERIVED[how])
    command = f"{flags('glue')} --do_train --num_train_epochs 1 --cache_dir {tmp_path}/cache"
    for name in ("cold", "warm"):
        script(mine, f"{command} --output_dir {tmp_path}/{name}").ok()
    assert weight_gap(tmp_path / "cold", tmp_path / "warm") == 0


@pytest.mark.cpu
def test_a_derived_table_follows_the_weights(flags, tmp_path):
    mine = copy_that_derives(tmp_path / "mine.py", ".map(lambda row: row)")
    command = f"{flags('glue')} --do_train --max_steps 2 --cache_dir {tmp_path}/cache --output_dir {tmp_path}"
    script(mine, f"{command}/first --class_weights 9,1").ok()
    for name, program in ("second", mine), ("plain", "glue"):
        script(program, f"{command}/{name} --class_weights 1,9").ok()
    assert weight_gap(tmp_path / "second", tmp_path / "plain") == 0


@pytest.mark.cpu
def test_a_derived_table_follows_the_helper_that_made_it(flags, tmp_path):
    line = "        features = task.make_features"
    mapping = f"""\
        import sys; sys.path.insert(0, {str(tmp_path)!r}); import helper
        task.tables["validation"] = task.tables["validation"].map(helper.clean)
"""
    mine = edited("glue", tmp_path / "mine.py", line, mapping + line)
    reading = f"int(open('{tmp_path}/length').read())"  # which no hash of the code can see
    (tmp_path / "helper.py").write_text(f"def clean(row):\n    return {{'text': row['text'][:{reading}]}}\n")
    losses = []
    for length, extra in (99, ""), (9, ""), (9, "--overwrite_cache"):
        (tmp_path / "length").write_text(str(length))
        tokenisings(tmp_path, mine, f"{flags('glue')} {extra}")
        losses.append(results(tmp_path / "out")["eval_loss"])
    assert losses[0] != losses[1] == losses[2]
