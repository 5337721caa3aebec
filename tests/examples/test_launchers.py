"""The real launchers, from another folder."""

import json
import shlex
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.helpers.launch import (
    ROOT,
    commands,
    environment,
    free_port,
    read,
    results,
    script,
    script_path,
    torchrun,
    weight_gap,
)

TRAIN = "--do_train --do_eval --max_steps 4 --save_steps 2"


@pytest.mark.parametrize("task", ["glue", "qa", "clm"])
def test_a_copy_of_each_script_forms_one_job_under_torchrun(flags, tmp_path, task):
    shutil.copy(script_path(task), tmp_path / "mine.py")
    job = commands(f"{torchrun()} mine.py {flags(task)} {TRAIN} --output_dir out", cwd=tmp_path).ok()
    assert job.log.count("16 = 2 ranks x 8 rows") == 1
    script(task, f"{flags(task, tmp_path / 'out')} --do_eval --output_dir {tmp_path}/one").ok()
    assert results(tmp_path / "one")["eval_loss"] == pytest.approx(
        results(tmp_path / "out")["eval_loss"], abs=1e-5
    )


@pytest.mark.slow
@pytest.mark.cpu
def test_torchrun_restarts_a_killed_job_and_it_resumes(flags, tmp_path):
    (tmp_path / "dying.py").write_text(
        "import os, runpy\nfrom tests.helpers import faults\n"
        "if os.environ['TORCHELASTIC_RESTART_COUNT'] == '0':\n    faults.at_step(3, faults.kill, 1)\n"
        f"runpy.run_path({str(script_path('clm'))!r}, run_name='__main__')\n"
    )
    command = f"{flags('clm', dropout=True)} {TRAIN} --output_dir {tmp_path}"
    assert (
        "resuming from"
        in commands(f"{torchrun()} --max-restarts 1 {tmp_path}/dying.py {command}/out").ok().log
    )
    script("clm", f"{command}/whole", 2).ok()
    assert weight_gap(tmp_path / "out", tmp_path / "whole") == 0


@pytest.mark.slow
def test_the_old_launcher_with_a_settings_file(models, tmp_path):
    settings = {
        "model_name_or_path": f"{models}/gpt2",
        "validation_file": f"{ROOT}/tests/inputs/clm/short.txt",
    }
    (tmp_path / "run.json").write_text(json.dumps(settings | {"do_eval": True, "output_dir": str(tmp_path)}))
    commands(f"{torchrun().replace('.run', '.launch')} {script_path('clm')} {tmp_path}/run.json").ok()
    assert read(tmp_path / "eval_record.json")["processes"] == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "processes"), [("--num_processes 1", 1), ("--multi_gpu --num_processes 2", 2)]
)
def test_accelerate_launch(flags, tmp_path, options, processes):
    launcher = f"-m accelerate.commands.launch {options} --main_process_port {free_port()}"
    commands(f"{launcher} {script_path('glue')} {flags('glue')} {TRAIN} --output_dir {tmp_path}").ok()
    assert read(tmp_path / "run_record.json")["processes"] == processes


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_an_install_runs_as_a_module(flags, tmp_path, kind):
    """The libraries come from this environment, and everyrank from the last commit."""

    def python(line, executable=sys.executable):
        subprocess.run([executable, *shlex.split(line)], check=True, cwd=tmp_path, timeout=300)

    source = f"git+file://{ROOT}"
    if kind == "wheel":
        python(f"-m pip wheel --no-deps --wheel-dir . {source}")
        (source,) = tmp_path.glob("*.whl")
    python("-m venv --without-pip venv")
    python(f"-m pip --python venv/bin/python install --no-deps {source}")
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    installed = {path.name for path in site.iterdir() if not path.name.endswith(("dist-info", "__pycache__"))}
    assert installed == {
        "run_qa.py",
        "run_glue.py",
        "run_clm.py",
        "compare_runs.py",
        "utils_qa",
        "utils_glue",
        "utils_clm",
        "utils_common",
    }
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    options = {
        "python": tmp_path / "venv/bin/python",
        "cwd": tmp_path,
        "env": environment(2) | {"PYTHONPATH": ""},
    }
    for task in ("glue", "qa", "clm"):
        commands(f"{torchrun()} -m run_{task} {flags(task)} {TRAIN} --output_dir {task}", **options).ok()
        assert read(tmp_path / task / "run_record.json")["processes"] == 2
        assert results(tmp_path / task)["eval_loss"] > 0
    assert "no clear difference" in commands("-m compare_runs glue glue", **options).ok().log
