PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt
INSTALLED := $(VENV)/.installed
READY := $(VENV)/.ready
NPM := tests/grafana/npm

unexport PYTHONUNBUFFERED PYTHONDONTWRITEBYTECODE

TRAINERS ?= $(notdir $(patsubst %/,%,$(dir $(wildcard tests/trainers/*/requirements.txt))))

.PHONY: demo test test-quick test-integrations test-image lint docs bench bench-scale bench-compare bench-peers soak
.PHONY: bench-findings bench-findings-device

demo: $(INSTALLED)
	$(BIN)/stepwatch demo

test: $(READY) $(if $(shell command -v npm),$(NPM)/node_modules)
	$(BIN)/pytest --numprocesses 4 --dist worksteal

# Only the tests that start no job or other process. tests/conftest.py picks them.
test-quick: $(READY)
	$(BIN)/pytest --quick --quiet -r fE

# The trainers' pinned dependencies conflict, so each has its own environment. TRAINERS=lightning runs one.
test-integrations: $(TRAINERS:%=.venvs/%/.ready)
	set -e; for trainer in $(TRAINERS); do .venvs/$$trainer/bin/pytest tests/trainers/$$trainer; done

# Builds and tests the Dockerfile without a Docker engine or a registry. It needs root, buildah and debootstrap.
# TARGETS="daemon demo" adds the image with torch; BUILD_FLAGS go to `buildah bud`.
TARGETS ?= daemon
IMAGES ?= /var/tmp/stepwatch-images
CA_BUNDLE ?= /etc/ssl/certs/ca-certificates.crt
BUILDAH := buildah --storage-driver vfs --root $(IMAGES)/storage --runroot $(IMAGES)/run

test-image: $(READY) $(IMAGES)/.base
	set -e; for target in $(TARGETS); do \
		$(BUILDAH) bud --isolation chroot --pull-never --format docker --build-arg BASE_IMAGE=localhost/stepwatch-base \
			--volume $(CA_BUNDLE):/etc/ssl/certs/ca-certificates.crt:ro $(BUILD_FLAGS) \
			--target $$target --tag localhost/stepwatch-$$target .; \
		BUILDAH="$(BUILDAH)" $(BIN)/pytest -s tests/image/check_$$target.py; \
	done
	$(BUILDAH) rmi --prune

$(IMAGES)/.base:
	mkdir -p $(IMAGES)
	rm -rf $(IMAGES)/tree
	debootstrap --variant=minbase --include=python3,python3-venv,ca-certificates bookworm $(IMAGES)/tree
	rm $(IMAGES)/tree/var/cache/apt/archives/*.deb
	printf '[global]\ncert = /etc/ssl/certs/ca-certificates.crt\n' > $(IMAGES)/tree/etc/pip.conf
	set -e; base=$$($(BUILDAH) from scratch); $(BUILDAH) add --quiet $$base $(IMAGES)/tree /; \
		$(BUILDAH) config --env PATH=/usr/sbin:/usr/bin:/sbin:/bin $$base; \
		$(BUILDAH) commit --quiet --rm --format docker $$base localhost/stepwatch-base
	rm -rf $(IMAGES)/tree
	touch $@

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Rewrites the tables in docs/, the golden scrape and the dashboards from the code.
docs: $(READY)
	$(BIN)/pytest tests/test_docs.py tests/daemon/test_scrape.py --rewrite
	$(BIN)/pytest tests/grafana/test_dashboards.py -k committed --rewrite

bench: $(INSTALLED)
	$(BIN)/python benchmarks/hot_path.py
	$(BIN)/python benchmarks/waits.py
	$(BIN)/python benchmarks/in_a_job.py
	$(BIN)/python benchmarks/overhead_estimate.py
	$(BIN)/python benchmarks/capture_cost.py
	$(BIN)/python benchmarks/place_sampling.py

bench-scale: $(READY)
	$(BIN)/python benchmarks/daemon_cost.py
	$(BIN)/python benchmarks/cluster.py
	$(BIN)/python benchmarks/record_reading.py

bench-compare: $(INSTALLED)
	$(BIN)/python benchmarks/compare_gate.py

bench-peers: .venvs/axolotl/.ready
	.venvs/axolotl/bin/python -m pip install --quiet traceml-ai==0.5.0
	.venvs/axolotl/bin/python benchmarks/peers.py

bench-findings: $(INSTALLED)
	$(BIN)/python benchmarks/findings.py

bench-findings-device: $(INSTALLED)
	$(BIN)/python benchmarks/findings_device.py

soak: $(INSTALLED)
	$(BIN)/python benchmarks/soak.py

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	@echo "Installing into $(VENV). PyPI's torch comes with CUDA, a download of several GB."
	$(INSTALL) --editable . numpy prometheus-client
	touch $@

# Tests load captures with HolisticTraceAnalysis, whose own requirements would bring in all of JupyterLab.
$(READY): $(INSTALLED)
	$(INSTALL) --quiet --editable '.[dev]'
	$(INSTALL) --quiet --no-deps HolisticTraceAnalysis
	touch $@

# Tests use one module of @grafana/prometheus, so it comes without its dependencies, which include a whole code editor.
$(NPM)/node_modules: $(NPM)/package-lock.json
	cd $(NPM) && npm ci --loglevel=error --no-audit --no-fund --ignore-scripts
	mkdir $@/@grafana/prometheus
	cd $@/@grafana/prometheus && tar -xzf "$$(npm pack --silent @grafana/prometheus@13.2.3)" --strip-components=1
	touch $@

# The packages in a trainer's no-deps.txt are installed without their dependencies, which may need a CUDA build of torch.
.SECONDEXPANSION:
.venvs/%/.ready: pyproject.toml $$(wildcard tests/trainers/$$*/*.txt)
	$(PYTHON) -m venv .venvs/$*
	.venvs/$*/bin/python -m pip install --quiet --editable . torch==2.13.0 hypothesis pytest pytest-timeout \
		prometheus-client --requirement tests/trainers/$*/requirements.txt
	$(if $(wildcard tests/trainers/$*/no-deps.txt),.venvs/$*/bin/python -m pip install --quiet --no-deps \
		--requirement tests/trainers/$*/no-deps.txt)
	touch $@
