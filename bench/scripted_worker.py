"""`scripted_worker.py SCRIPT MODEL [flags]` is `tercet worker MODEL [flags]` with scripted_engine.py as its engine."""

import sys
from pathlib import Path

from tercet.cli import main
from tercet_worker.executor.engine_client import EngineClient

if __name__ == "__main__":
    EngineClient.program = str(Path(__file__).with_name("scripted_engine.py")), sys.argv[1]
    sys.argv[1] = "worker"
    sys.argv += ["--load-format", "dummy"]  # so that no weights are fetched
    main.main()
