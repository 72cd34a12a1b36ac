PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

DATA ?= demo
STUDY ?= all
# Passed through the environment, so that the shell never reads the path's spaces, brackets or quotes.
export DATA_ROOT := $(value ROOT)
unexport ROOT
BENCH_DATA = $${DATA_ROOT:+--root "$$DATA_ROOT"}
TO_DOWNLOAD = $(if $(findstring data.root=,$(ARGS))$(filter --dry-run,$(ARGS)),,$(filter visdrone hit_uav,$(DATA)))

.PHONY: demo ablation test test-fast test-kills test-slurm lint bench bench-gpu check-gpu install

# With `exec`, a SIGTERM to make reaches the sweep, and not only a shell.
demo: $(INSTALLED)
	exec $(BIN)/skyablate study lsa_ablation --report $(ARGS)

ablation: $(INSTALLED)
	$(if $(TO_DOWNLOAD),exec $(BIN)/skyablate data download $(DATA) --if-absent $${DATA_ROOT:+--root "$$DATA_ROOT"})
	exec $(BIN)/skyablate study $(STUDY) --report data=$(DATA) $${DATA_ROOT:+"data.root=$$DATA_ROOT"} $(if $(SEEDS),seeds=$(SEEDS)) $(ARGS)

# One thread a process: torch's spin while they wait, and with more threads than cores the tests crawl.
test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal --durations 10

test-fast: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal -m 'not slow and not slurm'

test-kills: $(INSTALLED)
	SKYABLATE_TEST_KILLS=20 $(BIN)/pytest -k after_random_kills

test-slurm: $(INSTALLED)
	tests/slurm/cluster.sh $(BIN)/pytest -m slurm tests/slurm

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED)
	$(BIN)/python benchmarks/training.py $(BENCH_DATA)
	$(BIN)/python benchmarks/training.py $(BENCH_DATA) --resolution 1504 --batch-size 4 --images 24
	$(BIN)/python benchmarks/modern_hosts.py $(BENCH_DATA) --data visdrone --images 96 --epochs 2 --seeds 1
	$(BIN)/python benchmarks/paper_models.py $(BENCH_DATA)
	$(BIN)/python benchmarks/loader.py $(BENCH_DATA)
	$(BIN)/python benchmarks/kernels.py
	$(BIN)/python benchmarks/growth.py $(BENCH_DATA)
	$(BIN)/python benchmarks/validation.py $(BENCH_DATA)
	$(BIN)/python benchmarks/prediction.py $(BENCH_DATA)
	$(BIN)/python benchmarks/tiling.py $(BENCH_DATA)
	$(BIN)/python benchmarks/orthomosaic.py $(BENCH_DATA)
	$(BIN)/python benchmarks/scoring.py
	$(BIN)/python benchmarks/reading.py
	$(BIN)/python benchmarks/start_up.py
	$(BIN)/python benchmarks/scale.py

# Not echoed, so that standard output is the JSON document alone.
check-gpu: $(INSTALLED)
	@exec $(BIN)/python benchmarks/check_gpu.py $(BENCH_DATA) $(ARGS)

bench-gpu: $(INSTALLED)
	@exec $(BIN)/python benchmarks/check_gpu.py --install-peers $(BENCH_DATA) $(ARGS)

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable ".[dev,onnx,openvino,optuna]"
	# trackers requires opencv-python, which would overwrite opencv-python-headless.
	$(BIN)/pip install --no-deps "trackers>=2.6,<3"
	touch $@
