"""Imported once by the fork server, so that each test rank starts in milliseconds."""

import gc
import importlib.metadata
import tempfile

MODULES = """
    utils_qa utils_glue utils_clm utils_common.task tools.events tools.pretend_gpu
    tests.helpers.faults tests.helpers.plain tests.helpers.tiny tests.helpers.watch
    openpyxl peft pytest scipy.stats sklearn.metrics transformers.models.auto.tokenization_auto
    transformers.models.bert.modeling_bert transformers.models.gpt2.modeling_gpt2
    transformers.models.llama.modeling_llama torch.distributed.algorithms.join torch.distributed.checkpoint
    torch.distributed.algorithms.ddp_comm_hooks torch.distributed.fsdp torch.testing torch.utils.serialization
""".split()


def make_first_calls():
    """Libraries build tables and compile patterns when they are first used, which each rank would repeat."""
    import torch
    import transformers

    from tests.helpers import tiny
    from utils_common.data.cache_keys import key_of

    key_of(len, ())
    list(importlib.metadata.distributions(name="torch"))
    if torch.cuda.device_count():  # the rest may start CUDA, which a fork cannot inherit
        return
    importlib.import_module("peft.tuners.lora.bnb")
    transformers.logging.disable_progress_bar()  # a bar makes a thread, and a lock that forks would share
    with tempfile.TemporaryDirectory() as folder, torch.random.fork_rng(devices=[]):  # these set a seed
        for model in tiny.bert(), tiny.gpt2():
            model.save_pretrained(folder)
            type(model).from_pretrained(folder, use_kernels=False)
    transformers.logging.enable_progress_bar()


gc.disable()  # imports leave little garbage, and looking for it would take a fifth of their time
for name in MODULES:
    importlib.import_module(name)
make_first_calls()
gc.freeze()  # or a rank's collection would walk these modules, and so copy all their pages
gc.enable()
