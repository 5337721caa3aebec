"""What the figures were measured on."""

import platform
import re
from pathlib import Path

import torch


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{found[1] if found else platform.processor()} with {torch.backends.cpu.get_cpu_capability()}"
