import subprocess
import sys
from dataclasses import asdict

from tercet.runtime.engine_args import EngineArgs
from tercet.runtime.settings import WorkerServerSettings
from tercet_worker.main import engine_config


def test_every_engine_flag_reaches_the_engine():
    changed = {name: object() for name in asdict(EngineArgs())} | {"enable_lora": True}
    config = engine_config(WorkerServerSettings(model="any").model_copy(update=changed), None)
    assert {name: getattr(config, name) for name in changed} == changed


def test_the_engine_does_not_wait_for_numpy_to_be_imported_here():
    code = "import sys, tercet_worker.main; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
