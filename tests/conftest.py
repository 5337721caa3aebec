import gc
import multiprocessing.forkserver
import os
import shutil
import tempfile

import pytest

# These come before any import of torch or the hub client, which read them once.
SCRATCH = tempfile.mkdtemp(prefix="everyrank-tests-")
os.environ |= {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "TOKENIZERS_PARALLELISM": "false",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # asking whether there is a GPU must not spoil a fork
    "TMPDIR": SCRATCH,  # a forked rank ends without tidying up
    "HF_DATASETS_CACHE": f"{SCRATCH}/datasets",
    "HF_METRICS_CACHE": f"{SCRATCH}/metrics",
    "HF_MODULES_CACHE": f"{SCRATCH}/modules",
    "PYTHONPATH": os.pathsep.join(
        filter(None, [os.path.dirname(os.path.dirname(__file__)), os.getenv("PYTHONPATH")])
    ),
}


def pytest_addoption(parser):
    parser.addoption("--require-gpus", type=int, default=0, help="fail unless this many GPUs are visible")
    parser.addoption("--smoke-table", action="store_true", help="end with a table of the cases")


def pytest_configure(config):
    if "pretrained" not in config.option.markexpr.replace("not pretrained", ""):
        os.environ["HF_HUB_OFFLINE"] = "1"
    if wanted := config.option.require_gpus:
        from tests.helpers.launch import GPUS

        if wanted > GPUS:
            raise pytest.UsageError(f"--require-gpus {wanted}: this machine shows {GPUS}")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector off the libraries, as the fork server does."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    shutil.rmtree(SCRATCH, ignore_errors=True)


def pytest_terminal_summary(terminalreporter, config):
    if not config.option.smoke_table:
        return
    outcomes = {"passed": "pass", "failed": "FAIL", "error": "FAIL", "skipped": "skipped"}
    reports = [
        (word, report) for key, word in outcomes.items() for report in terminalreporter.stats.get(key, [])
    ]
    terminalreporter.write_line(f"\n{'case':<62}{'ran on':<16}{'seconds':>7}  result")
    for word, report in sorted(reports, key=lambda pair: pair[1].nodeid):
        case = report.nodeid.partition("::test_")[2].replace("_", " ")
        place = dict(report.user_properties).get("ran on", "")
        terminalreporter.write_line(f"{case:<62}{place:<16}{getattr(report, 'duration', 0):>7.0f}  {word}")


@pytest.fixture(scope="session", autouse=True)
def _start_fork_server():
    """Before any test hides the GPUs, because libraries remember what they saw on import."""
    import tests.helpers.launch  # noqa: F401

    multiprocessing.forkserver.ensure_running()


@pytest.fixture(autouse=True)
def _hide_gpus(request, monkeypatch):
    if request.node.get_closest_marker("cpu"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A folder of saved models with their tokenizers."""
    import transformers

    from tests.helpers import tiny

    folder = tmp_path_factory.mktemp("models")
    wordpiece, byte_level = tiny.wordpiece(), tiny.byte_level()
    for name, (model, tokenizer) in {
        "bert": (tiny.bert(transformers.BertModel), wordpiece),
        "bert-dropout": (tiny.bert(transformers.BertModel, dropout=0.1), wordpiece),
        "sentiment": (tiny.bert(id2label={0: "NEGATIVE", 1: "POSITIVE"}), wordpiece),
        "reader": (tiny.bert(transformers.BertForQuestionAnswering), wordpiece),
        "unnamed": (tiny.bert(), wordpiece),
        "gpt2": (tiny.gpt2(), byte_level),
        "gpt2-dropout": (tiny.gpt2(dropout=0.1), byte_level),
    }.items():
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    return folder


@pytest.fixture(scope="session")
def flags(models, pytestconfig):
    """The flags that give a script a tiny model and the sample data."""
    from tests.helpers.launch import SAMPLES

    def make(task, model=None, dropout=False):
        name, data, extra = {
            "glue": ("bert", "reviews_{}.csv", ""),
            "qa": (
                "bert",
                "questions_{}.json",
                "--max_seq_length 48 --doc_stride 16",
            ),  # several windows each
            "clm": ("gpt2", "logbook_{}.txt", "--block_size 48"),
        }[task]
        model = model or models / (name + "-dropout" * dropout)
        train, dev = (SAMPLES / data.format(split) for split in ("train", "dev"))
        if "not slow" in pytestconfig.option.markexpr:  # the quick tests of other things can do without it
            extra += " --check_saved_model false"
        return f"--model_name_or_path {model} --train_file {train} --validation_file {dev} {extra}"

    return make
