from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCES = [ROOT / "shared/tercet", *ROOT.glob("services/*/tercet_*")]


def test_no_folder_has_more_than_16_modules():
    modules = [path for source in SOURCES for pattern in ("*.py", "*.js") for path in source.rglob(pattern)]
    [(fullest, count)] = Counter(path.parent for path in modules).most_common(1)
    assert count <= 16, f"{fullest} needs a subpackage"
