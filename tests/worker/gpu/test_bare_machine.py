"""A machine with a card often has torch and transformers, but none of the server's libraries."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]
ABSENT = "grpc", "llguidance", "pydantic", "pydantic_settings", "redis", "fastapi", "msgspec", "av", "gguf", "openai"


def test_the_parts_of_gpu_check_have_every_test_and_need_none_of_them():
    commands = subprocess.check_output(["make", "--dry-run", "gpu-check"], cwd=ROOT, text=True)
    files = set(re.findall(r"tests/\S+\.py", commands))
    assert {path.name for path in Path(__file__).parent.glob("test_triton_*.py")} <= {Path(one).name for one in files}
    modules = sorted(one.removesuffix(".py").replace("/", ".") for one in files)
    program = f"import sys; sys.modules.update(dict.fromkeys({ABSENT})); import {', '.join(modules)}"
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
