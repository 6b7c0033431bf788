# Each target first makes a virtual environment, if there is none. That is .venv, unless STACK is
# "oldest" (every lower bound; needs Python 3.11 or 3.12) or "newest" (JAX alone, on Python 3.13).
PYTHON ?= python3
NEWEST_PYTHON ?= python3.13
VENV := .venv$(STACK:%=-%)
BIN := $(VENV)/bin
READY := $(VENV)/ready
BACKENDS := jax $(if $(filter newest,$(STACK)),,tensorflow torch)
MARKS := not heavy
export TF_CPP_MIN_LOG_LEVEL ?= 2

# The tests that lean hardest on a framework's version.
TELLING := tests/backends/on_$$KERAS_BACKEND tests/test_released.py tests/training/test_costs.py \
	tests/deferred/test_readers.py tests/optimizers/test_arguments.py \
	tests/checkpoints/test_fit.py::test_it_goes_on_at_the_very_batch \
	-k "not (fbgemm or any_order or changed_private or every_number or every_pickled or saved_model)"

WITH_TRITON := KERAS_BACKEND=torch OMP_NUM_THREADS=1 PYTHONPATH=.venv-triton \
	.venv/bin/python -m pytest -q
# Of the other tests, those that run each kind of program in a kernel.
ON_THE_KERNEL := tests/rules/test_rules.py tests/deferred/test_catch_up.py tests/layers \
	tests/optimizers/test_own_rules.py -m "not heavy" -k "test_gpu_kernel \
	or (test_lazy and fused) or (fused and RowwiseAdam) or (fused and test_own_rules) \
	or (every_rule_with and (AdamW or centered or Nadam)) or (fused and (attached or a_step_equals))"

.PHONY: test $(BACKENDS:%=test-%) lint demo bench gpu notebooks check-notebooks check-install \
	check-heavy check-stacks check-stack check-triton check-interpreted check-compiled check-xla \
	check-exports check-libraries

# One backend a process, all at once. All run even if one fails. The slowest gets the most time.
test: $(READY)
	@$(MAKE) --no-print-directory --keep-going --jobs=3 $(if $(filter output-sync,$(.FEATURES)),-O) \
		$(BACKENDS:%=test-%)

$(BACKENDS:%=test-%): test-%: $(READY)
	export KERAS_BACKEND=$* $(if $(STACK),CASES=few) OMP_WAIT_POLICY=passive; \
		nice -n $(if $(filter tensorflow,$*),0,2) $(BIN)/python -m pytest -q -m "$(MARKS)" \
		$(if $(STACK),$(TELLING))

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

demo: $(READY)
	$(if $(filter newest,$(STACK)),KERAS_BACKEND=jax) $(BIN)/python tutorials/demo.py

bench: $(READY) .venv-torchrec/ready
	$(BIN)/python -m benchmarks $(ONLY)

# In the caller's own environment, which has the frameworks' CUDA builds.
gpu:
	PYTHONPATH=backends$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m benchmarks.gpu $(ONLY)

# The GPU kernel without a GPU: in Triton's interpreter, and through its compiler.
check-triton:
	$(MAKE) check-interpreted check-compiled

check-interpreted: .venv-triton/ready
	TEST_DEVICE=interpreter $(WITH_TRITON) tests/gpu $(ON_THE_KERNEL)

check-compiled: .venv-triton/ready
	$(WITH_TRITON) tests/compilers/test_triton.py

# Each export in its real runtime, and other libraries' layers and readers.
check-exports check-libraries: check-%: .venv-%/ready
	for backend in $(BACKENDS); do \
		KERAS_BACKEND=$$backend .venv-$*/bin/python -m pytest -q tests/$* || exit; done

check-xla: .venv-xla/ready
	KERAS_BACKEND=jax .venv-xla/bin/python -m pytest -q tests/compilers/test_xla.py

notebooks: $(READY)
	$(BIN)/python tutorials/execute.py --store

check-notebooks: $(READY)
	$(BIN)/python tutorials/execute.py

check-install: $(READY)
	$(BIN)/python tests/installs.py

check-heavy:
	$(MAKE) test MARKS=heavy

check-stacks:
	$(MAKE) check-stack STACK=oldest
	$(MAKE) check-stack STACK=newest

check-stack: test
	KERAS_BACKEND=jax $(BIN)/python tutorials/demo.py | grep -E 'embeddings.+rows.+fused'

# FBGEMM, an oracle and a rival, is built for one release of torch and for Linux.
.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet torch==2.13.0 \
		'fbgemm-gpu-cpu==1.8.0; sys_platform == "linux"' --editable '.[tensorflow,jax,torch,dev]'
	touch $@

.venv-oldest/ready: .venv/ready
	.venv/bin/uv venv --quiet --clear --python .venv/bin/python .venv-oldest
	.venv/bin/uv pip install --quiet --python .venv-oldest --resolution lowest-direct \
		--editable '.[tensorflow,jax,torch,demo,test]'
	touch $@

# pyenv runs a Python that isn't its default only if PYENV_VERSION names it.
.venv-newest/ready: .venv/ready
	PYENV_VERSION=3.13 $(NEWEST_PYTHON) -m venv --clear --without-pip .venv-newest
	.venv/bin/uv pip install --quiet --python .venv-newest --editable '.[jax,demo,test]'
	touch $@

# Triton stays out of .venv, as it would change what torch's compiler does in the other tests.
.venv-triton/ready: .venv/ready
	.venv/bin/uv pip install --quiet --python .venv --target .venv-triton triton==3.6.0
	touch $@

# These see .venv's packages behind their own, so their pins don't reach the other tests.
define install_beside
	.venv/bin/python -m venv --clear --without-pip $(@D)
	echo "import site; site.addsitedir('$$(echo $(CURDIR)/.venv/lib/*/site-packages)')" \
		> $$(echo $(@D)/lib/*/site-packages)/main.pth
	$(@D)/bin/python -m pip install --quiet --no-compile torch==2.13.0 $(1)
endef

.venv-exports/ready .venv-libraries/ready: .venv-%/ready: .venv/ready tests/%/requirements.txt
	$(call install_beside,--requirement tests/$*/requirements.txt)
	touch $@

# TorchRec is a rival in the benchmarks. By itself it would bring FBGEMM's build for CUDA.
.venv-torchrec/ready: .venv/ready
	$(call install_beside,tensordict torchmetrics==1.0.3 pyre-extensions tqdm)
	$(@D)/bin/python -m pip install --quiet --no-compile --no-deps torchrec==1.8.0
	touch $@

# XLA's compiler needs NVIDIA's assembler, but none of the CUDA libraries.
.venv-xla/ready: .venv/ready
	PYENV_VERSION=3.13 $(NEWEST_PYTHON) -m venv --clear --without-pip .venv-xla
	.venv/bin/uv pip install --quiet --python .venv-xla --editable '.[jax,test]' \
		jax==0.11.2 jax-cuda12-plugin==0.11.2 nvidia-cuda-nvcc-cu12
	touch $@
