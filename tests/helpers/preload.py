"""Imported once by the fork server, so that each test rank starts in milliseconds."""

import importlib

for name in (
    *(
        "utils_qa",
        "utils_glue",
        "utils_clm",
        "utils_common.task",
        "sklearn.metrics",
        "scipy.stats",
        "peft",
        "openpyxl",
    ),
    *(f"transformers.models.{kind}.modeling_{kind}" for kind in ("bert", "gpt2", "llama")),
    *("transformers.models.auto.tokenization_auto", "torch.distributed.fsdp", "pytest", "tools.events"),
    *("torch.distributed.algorithms.join", "torch.utils.serialization", "torch.testing"),
    "torch.distributed.checkpoint",
):
    importlib.import_module(name)

# peft imports this one for each adapter. Beside a GPU it may start CUDA, which a fork cannot inherit.
if not importlib.import_module("torch").cuda.device_count():
    importlib.import_module("bitsandbytes")
    importlib.import_module("peft.tuners.lora.bnb")

# Otherwise each rank builds this table when it loads its first model.
importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("bert")

# And reads the list of installed packages, for its record.
list(importlib.import_module("importlib.metadata").distributions(name="torch"))

# The Trainer collects garbage before it trains. Walking these modules would copy all their pages.
importlib.import_module("gc").freeze()
