# Each target first makes a virtual environment in .venv, if there is none.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
BACKENDS := jax tensorflow torch
export TF_CPP_MIN_LOG_LEVEL ?= 2

.PHONY: test $(BACKENDS:%=test-%) lint demo bench gpu notebooks check-notebooks check-install

# One backend a process, all at once. All run even if one fails.
test: $(READY)
	@$(MAKE) --no-print-directory --keep-going --jobs=3 $(if $(filter output-sync,$(.FEATURES)),-O) \
		$(BACKENDS:%=test-%)

$(BACKENDS:%=test-%): test-%: $(READY)
	OMP_WAIT_POLICY=passive KERAS_BACKEND=$* $(BIN)/python -m pytest -q

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

demo: $(READY)
	$(BIN)/python tutorials/demo.py

bench: $(READY)
	$(BIN)/python -m benchmarks $(ONLY)

# In the caller's own environment, which has the frameworks' CUDA builds.
gpu:
	PYTHONPATH=backends $(PYTHON) -m benchmarks.gpu

notebooks: $(READY)
	$(BIN)/python tutorials/execute.py --store

check-notebooks: $(READY)
	$(BIN)/python tutorials/execute.py

check-install: $(READY)
	$(BIN)/python tests/installs.py

# FBGEMM, an oracle and a rival, is built for one release of torch and for Linux.
$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet torch==2.13.0 \
		'fbgemm-gpu-cpu==1.8.0; sys_platform == "linux"' --editable '.[tensorflow,jax,torch,dev]'
	touch $@
