"""Which columns and labels are picked. No process is launched here."""

import shlex
from types import SimpleNamespace

import pytest
from transformers import AutoConfig, AutoTokenizer, HfArgumentParser

from tests.helpers.tables import table
from utils_common import Cache, UserError
from utils_common.arguments import Provenance
from utils_glue import GlueDataArguments, GlueModelArguments, choose_labels, make_features, read_examples


@pytest.fixture
def choose(models, tmp_path):
    def labels_and_rows(model, content, extra=""):
        (tmp_path / "rows.csv").write_text(content)
        extra += f" --model_name_or_path {models / model}"
        words = shlex.split(f"--validation_file {tmp_path}/rows.csv --cache_dir {tmp_path} {extra}")
        parser = HfArgumentParser([GlueDataArguments, GlueModelArguments])
        data_args, model_args = parser.parse_args_into_dataclasses(words)
        args = SimpleNamespace(do_train=False, do_eval=True, do_predict=False, provenance=Provenance())
        examples = read_examples(data_args, model_args, args, Cache(model_args, data_args))
        labels, tables = choose_labels(
            examples, AutoConfig.from_pretrained(models / model), data_args, model_args
        )
        return labels, tables["validation"]

    return labels_and_rows


@pytest.mark.parametrize(
    ("model", "content", "extra", "words"),
    [
        ("sentiment", table(["good", "bad"]), "", "--labels"),
        ("unnamed", table(["good", "bad"]), "", "--labels"),
        ("sentiment", table(["1", "2"]), "", "'2' is not among"),
        ("sentiment", table(["positive"]), "--labels positive,negative", "contradicts the model"),
        ("sentiment", table(["0.5"]), "--do_regression", "--ignore_mismatched_sizes"),
        ("bert", table(["0.5", "1.5"]), "", "--do_regression"),
        ("bert", table(['"1,250"', "3"]), "--do_regression", "decimals or thousands"),
        ("bert", table(["x,1", "y,0"], "first,second,label"), "", "--text_column_names"),
        ("bert", table(["x,1", "y,0"], "text,mood,stars"), "", "--label_column_name"),
        ("bert", table(["good"], "the soup,bad"), "", "--column_names"),
        ("bert", table(["good", "bad", "good."]), "", "line 4: the label 'good.' looks like a slip"),
        ("bert", table(["0", "1", "NA"]), "", "'NA' looks like a slip"),
        ("bert", table(["good", "#N/A", "bad"]), "", "'#N/A' looks like a slip"),
        ("bert", table(["0.5"]) + "Total,3\n", "--do_regression", "line 8: this looks like a spreadsheet's"),
        ("bert", "text,label\n", "", "has no rows"),
    ],
    ids=lambda value: value if len(value) < 30 else "",
)
def test_what_is_not_plain_is_asked_for(choose, model, content, extra, words):
    with pytest.raises(UserError) as refusal:
        choose(model, content, extra)
    assert words in str(refusal.value)


def test_no_column_of_the_file_is_hidden_by_one_of_ours(choose, models, tmp_path):
    content = "Body,Text,Place,Stars,Label\nsoup,cold,Ripon,1,other\n"
    labels, rows = choose("sentiment", content, "--text_column_names body --label_column_name stars")

    def tokenize(batch, **_):
        return {"input_ids": [[1]], "got": [{name: values[0] for name, values in batch.items()}]}

    cache = Cache(GlueModelArguments(cache_dir=str(tmp_path)), GlueDataArguments())
    tokenizer = AutoTokenizer.from_pretrained(models / "sentiment")
    assert make_features(tokenize, {"test": rows}, cache, tokenizer, 8, labels)["test"][0]["got"] == {
        **{"id": "0", "line in the file": 2, "text": "soup", "text_pair": None, "label": "1"},
        **{"body": "soup", "file_text": "cold", "place": "Ripon", "stars": "1", "file_label": "other"},
        "row of the table": 0,
    }
