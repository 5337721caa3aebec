"""The libraries still have the private names that we use, and no other file uses any."""

import ast
import inspect

import accelerate
import datasets
import openpyxl
import pytest
import torch
import transformers
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper

from tests.helpers.launch import ROOT
from utils_clm import ClmTrainer
from utils_common import Trainer, private
from utils_qa import QaTrainer

OWNERS = {
    "_get_default_store": torch.distributed.distributed_c10d,
    "_orig_mod": torch._dynamo.eval_frame.OptimizedModule,
    "_C": torch,
    "_autograd": torch._C,
    "_get_current_graph_task_keep_graph": torch._C._autograd,
    "_pytree": torch.utils._pytree,
    "_dill": datasets.utils._dill,
    "_fingerprint": datasets.Dataset,
    "_is_accelerate_prepared": accelerate.Accelerator,
    "_original_forward": accelerate.Accelerator,
    "_get_source": openpyxl.worksheet._read_only.ReadOnlyWorksheet,
    "_checkpoint_wrapped_module": checkpoint_wrapper,
    "_apply": torch.nn.Module,
    "_init_weights": transformers.PreTrainedModel,
    "_is_hf_initialized": transformers.PreTrainedModel,
    "_version": torch.Tensor,
    "_no_split_modules": transformers.PreTrainedModel,
    "_keys_to_ignore_on_save": transformers.PreTrainedModel,
    "_attn_implementation": transformers.PreTrainedConfig,
    "_n_gpu": transformers.TrainingArguments,
    **dict.fromkeys(
        [
            *("_memory_tracker", "_created_lr_scheduler", "_get_learning_rate", "_load_callback_state"),
            "_get_num_items_in_batch",
        ],
        transformers.Trainer,
    ),
}
STANDARD_LIBRARY = {"_actions", "_asdict", "_current_frames", "_exit", "_fields", "_replace"}


def private_names(path):
    """Those that a file imports, reads as attributes or spells out, less those that it defines."""
    used, own = set(), set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.FunctionDef):
            own.add(node.name)
        elif isinstance(node, ast.Attribute):
            is_own = isinstance(node.ctx, ast.Store) and getattr(node.value, "id", "") == "self"
            (own if is_own else used).add(node.attr)
        elif isinstance(node, ast.ImportFrom):
            used |= {*(node.module or "").split("."), *(alias.name for alias in node.names)}
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and path.name == "private.py":
            used.add(node.value)
    return {name for name in used - own if name[:1] == "_" and name[:2] != "__" and name.isidentifier()}


@pytest.mark.parametrize("name", OWNERS)
def test_the_library_still_has_the_name(name):
    owner = OWNERS[name]
    assert hasattr(owner, name) or name in inspect.getsource(owner) or name in owner.__name__


def test_one_file_holds_them_all():
    found = {path: private_names(path) - STANDARD_LIBRARY for path in ROOT.glob("utils_*/**/*.py")}
    assert {path.name: names for path, names in found.items() if names} == {"private.py": set(OWNERS)}
    assert private.COMPILED in OWNERS


@pytest.mark.parametrize("kind", [Trainer, QaTrainer, ClmTrainer])
def test_no_private_method_is_overridden(kind):
    assert Trainer.__bases__ == (transformers.Trainer,)
    hidden = [name for name in vars(kind) if name[:1] == "_" and name[:2] != "__"]
    assert [name for name in hidden if hasattr(transformers.Trainer, name)] == []
