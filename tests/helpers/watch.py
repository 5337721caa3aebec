"""Each function here is a `before` for `launch.script`, and notes what a rank does."""

import os
import time

import torch


def count_tokenising(diary):
    import datasets

    plain_map = datasets.Dataset.map

    def noting_map(self, *arguments, **keywords):
        with diary.open("a") as file:
            print(torch.distributed.get_rank(), file=file)
        time.sleep(0.2)  # long enough for any other rank to walk in
        return plain_map(self, *arguments, **keywords)

    datasets.Dataset.map = noting_map


def watch_compiled_calls():
    """Note, for each call of an inductor graph, whether it was made for evaluation."""
    from torch._inductor import config
    from torch._inductor.output_code import CompiledFxGraph

    if "WORLD_SIZE" not in os.environ:  # the quick test's; scalar kernels compile in half the time
        config.cpp.vec_isa_ok = False
    calls, plain_call = set(), CompiledFxGraph.__call__

    def noting_call(graph, inputs):
        calls.add("evaluation" if graph.fx_kwargs["is_inference"] else "training")
        return plain_call(graph, inputs)

    CompiledFxGraph.__call__ = noting_call
    return calls
