MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PORT ?= 8000
PYTHON ?= python3
JOBS ?= 3

BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(CURDIR)/.tools/bin:$(PATH)

.PHONY: run install tools test test-quick lint format proto bench soak soak-jobs compare-commits gpu-check gpu-tune lock check-minimums

run: install  ## Serve MODEL on PORT; ARGS takes more flags
	exec "$(BIN)/tercet" serve $(MODEL) --port $(PORT) $(ARGS)

install: .venv/.installed  ## Fill .venv with the pinned versions

.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit("Tercet needs Python 3.11 or newer; set PYTHON." if sys.version_info < (3, 11) else 0)'
	test -x "$(BIN)/pip" || $(PYTHON) -m venv .venv
	"$(BIN)/pip" install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	@# pip would compile on one core, and libraries' own tests too. Like pip, pass over the files that do not compile.
	"$(BIN)/python" -m compileall -qq -j 0 -x /tests/ .venv/lib || true
	touch $@

tools:
	scripts/install-tools

# Each pytest process would rewrite the tests' assertions anew, and import libraries for plugins that no test uses.
test test-quick: export PYTHONDONTWRITEBYTECODE :=
# Huge pages take about a twelfth off the imports of each process that the tests start.
test test-quick: export GLIBC_TUNABLES ?= glibc.malloc.hugetlb=1
test test-quick: export PYTEST_ADDOPTS += -p no:anyio -p no:langsmith_plugin -p no:schemathesis

test:  ## Run the tests, JOBS files at a time; ARGS goes to pytest
	@$(MAKE) --no-print-directory -j 2 install tools
	"$(BIN)/python" -m compileall -q shared services  # the tests start hundreds of processes
	"$(BIN)/pytest" -n $(JOBS) --dist loadfile --no-loadscope-reorder $(ARGS)

test-quick:  ## About a minute's tests, from every package: those that tests/quick.txt lists
	@$(MAKE) --no-print-directory -j 2 install tools
	"$(BIN)/pytest" -q -n 2 --dist loadfile @tests/quick.txt $(ARGS)

lint: install  ## ruff, mypy, the import rules, and that the stubs match proto/
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"
	scripts/check-stubs

format: install
	"$(BIN)/ruff" check --fix-only .
	"$(BIN)/ruff" format .

proto: install  ## Regenerate the stubs after a change to proto/
	scripts/generate-stubs shared

bench: MODEL = HuggingFaceTB/SmolLM2-135M-Instruct
bench: install  ## Measure MODEL, beside the OpenAI server at PEER if one is given
	"$(BIN)/python" bench/compare.py $(MODEL) $(if $(PEER),--peer $(PEER)) $(ARGS)

bench-%: MODEL = HuggingFaceTB/SmolLM2-135M-Instruct
bench-amx bench-fleet: MODEL =
bench-embeddings: MODEL = sentence-transformers/all-MiniLM-L6-v2
bench-transcription: MODEL = openai/whisper-base
bench-%: install  ## Run bench/%.py: docs/performance.md lists them
	"$(BIN)/python" bench/$*.py $(MODEL) $(ARGS)

soak-jobs: install tools  ## Background responses and batches under 300 faults; SOAK_FAULTS changes that
	"$(BIN)/pytest" -s -n 0 tests/soak/jobs.py

soak: soak-jobs  ## That, and ten minutes of mixed traffic and kills; SOAK_SECONDS changes that
	"$(BIN)/pytest" -s -n 0 tests/soak/soak.py

compare-commits: install  ## Check that this checkout gives the very replies that the commit BASE gives
	BASE=$(or $(BASE),HEAD) "$(BIN)/pytest" -n 0 tests/compare_commits.py $(ARGS)

# These use the torch, triton, transformers and pytest that are at hand. Each part of the check is stopped within ten minutes.
GPU_JOBS ?= 12
GPU_PARTS := kernels quantized families features speed
GPU := tests/worker/gpu
GPU_KERNELS := $(wildcard tests/worker/kernels/test_*.py) $(GPU)/test_triton_tiles.py $(GPU)/test_triton_tuning.py
GPU_QUANTIZED := $(GPU)/test_triton_quantized.py $(GPU)/test_triton_quantized_models.py
GPU_FAMILIES := $(GPU)/test_triton_models.py $(GPU)/test_triton_families.py
GPU_FEATURES := $(filter-out $(GPU_KERNELS) $(GPU_QUANTIZED) $(GPU_FAMILIES) $(GPU)/test_compile.py,$(wildcard $(GPU)/test_*.py))
GPU_WHOLE_CARD := sized_by_profiling or share_of_the_card
gpu-pytest = timeout --foreground --signal INT --kill-after 15 $(1) $(PYTHON) -m pytest -q -n $(2) --durations 5 --continue-on-collection-errors

.PHONY: gpu-present $(GPU_PARTS:%=gpu-check-%)
gpu-tune $(GPU_PARTS:%=gpu-check-%): export PYTHONPATH := shared:services/worker:.:$(PYTHONPATH)
gpu-tune $(GPU_PARTS:%=gpu-check-%): gpu-present

gpu-present:
	@$(PYTHON) -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "torch sees no GPU.")'

gpu-tune:  ## On a GPU: store the fastest tiles, and measure against the targets, in nine minutes
	$(PYTHON) bench/gpu_tune.py $(ARGS)

gpu-check:  ## On a GPU: test and measure, as the parts gpu-check-NAME, whichever of them fail
	@$(MAKE) --no-print-directory -j 1 --keep-going $(GPU_PARTS:%=gpu-check-%)

gpu-check-kernels:
	$(call gpu-pytest,560,$(GPU_JOBS)) $(GPU_KERNELS) -k 'triton or cuda'

gpu-check-quantized:
	$(call gpu-pytest,560,$(GPU_JOBS)) $(GPU_QUANTIZED)

gpu-check-families:
	$(call gpu-pytest,560,$(GPU_JOBS)) $(GPU_FAMILIES)

gpu-check-features:
	$(call gpu-pytest,420,$(GPU_JOBS)) $(GPU_FEATURES) tests/worker/kv_cache/test_copier.py tests/worker/engine/test_accuracy.py \
		-k '(triton or cuda or (llama_variants and auto)) and not ($(GPU_WHOLE_CARD))'; status=$$?; \
	$(call gpu-pytest,130,0) $(GPU_FEATURES) -k '$(GPU_WHOLE_CARD)' && exit $$status

gpu-check-speed:
	timeout --foreground --kill-after 15 560 $(PYTHON) bench/gpu.py $(ARGS)

.PHONY: images push
images:  ## Build REGISTRY/tercet-*:TAG; IMAGES picks some, ENGINE is docker, podman or buildah, and ARGS goes to it
	scripts/images build $(ARGS)

push:  ## Push the images that 'make images' built with the same REGISTRY, TAG and IMAGES
	scripts/images push $(ARGS)

.PHONY: cluster-check
cluster-check: export CLUSTER_DIR ?= build/cluster
cluster-check: install  ## As root: the chart and its images on a one-node cluster, under traffic; ARGS goes to buildah
	scripts/cluster-tools "$$CLUSTER_DIR"
	scripts/cluster-images "$$CLUSTER_DIR" $(ARGS)
	"$(BIN)/pytest" -x -v -s -n 0 tests/cluster/check.py

check-minimums: tools  ## Serve with the oldest version of each library that pyproject.toml allows
	scripts/check-minimums $(PYTHON)

lock:  ## Pin what a new environment resolves to, keeping the versions of torch and triton
	scripts/lock $(PYTHON)
