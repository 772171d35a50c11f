# make demo [SQL=dump.sql]   show capture and replication on throw-away servers
# make test [ONLY=name]      the tests; make test-all adds the slow ones, object stores, and all again under ordered apply
# make test-remote           the capture and replication tests with a remote publisher, which test-all includes
# make bench [ONLY=name]     the benchmarks of docs/performance.md
# make lint                  rustfmt, clippy and ruff
# make install [PG_CONFIG=…] [PREFIX=…] [DESTDIR=…]

PG_CONFIG ?= /usr/lib/postgresql/15/bin/pg_config
PREFIX ?= /usr/local
CARGO ?= cargo
CARGO_TARGET_DIR ?= target

override PG_CONFIG := $(or $(shell command -v '$(PG_CONFIG)'),$(PG_CONFIG))
export PG_CONFIG CARGO_TARGET_DIR
export PGRX_PG_CONFIG_PATH = $(PG_CONFIG)

VERSION := $(shell sed -n "s/^default_version = '\(.*\)'/\1/p" extension/pg_cdc.control)
# Not before a recipe needs it, since the package that has pg_config may be missing until then.
MAJOR = $(shell '$(PG_CONFIG)' --version | sed 's/^[^0-9]*\([0-9]*\).*/\1/')
FEATURES = --no-default-features --features pg_cdc/pg$(MAJOR)
DEBUG := $(CARGO_TARGET_DIR)/debug
RELEASE := $(CARGO_TARGET_DIR)/release
TOOLS := $(CARGO_TARGET_DIR)/tools

# An extension's script is the files that its "order" lists.
script = $(addprefix $(1)/,$(shell grep '[.]sql$$' $(1)/order))

# Gathers the two extensions' files in $(1)/extension.  The tests' data folders may be of another release of the server.
define stage
	@rm -rf '$(1)/extension' '$(1)/clusters' && mkdir '$(1)/extension'
	@cp '$(1)/libpg_cdc.so' '$(1)/extension/pg_cdc.so'
	@cp extension/*.control '$(1)/extension/'
	@cat $(call script,sql) > '$(1)/extension/pg_cdc--$(VERSION).sql'
	@cat $(call script,sql/sqlserver) > '$(1)/extension/pg_cdc_sqlserver--$(VERSION).sql'
endef

MAIN_PATHS = $(or $(ONLY),--skip remote::faults --skip remote::following --skip remote::refusals)

# Runs the suite with a remote publisher, on which the log reader has role $(1).
remote_pass = PG_CDC_SHOW_LOGS=1 PG_CDC_PUBLISHER=$(1) $(CARGO) test --locked --workspace $(FEATURES) --test suite -- $(ONLY) \
	$$(awk '/^[a-z]/ && (NF == 1 || $$2 == "$(1)") { print "--skip", $$1 }' tests/left-out)

.PHONY: build release packages tools object-stores demo test test-remote test-all bench lint install clean

build: packages
	$(CARGO) build --locked --workspace $(FEATURES)
	$(call stage,$(DEBUG))

release: packages
	$(CARGO) build --locked --workspace $(FEATURES) --release
	$(call stage,$(RELEASE))

packages:
	@scripts/install-packages

# The libraries are pgbouncer's.
tools: packages
	@scripts/install-packages libevent-2.1-7 libc-ares2
	@scripts/unpack-tools '$(TOOLS)'
	@scripts/install-python '$(TOOLS)' peers

object-stores: tools
	@scripts/install-python '$(TOOLS)' stores
	@command -v npm >/dev/null || scripts/install-packages npm
	@test -x '$(TOOLS)/node_modules/.bin/azurite-blob' || npm install --silent --no-save --prefix '$(TOOLS)' azurite@3.33.0

demo: build
	@'$(DEBUG)/demo' $(if $(SQL),"$$SQL")

test: build tools
	PG_CDC_SHOW_LOGS=1 $(CARGO) test --locked --workspace $(FEATURES) -- $(MAIN_PATHS)

test-remote: build tools
	$(call remote_pass,superuser)
	$(call remote_pass,limited)

test-all: test-remote object-stores
	PG_CDC_SHOW_LOGS=1 PG_CDC_THOROUGH=1 $(CARGO) test --locked --workspace $(FEATURES) -- $(ONLY)
	PG_CDC_SHOW_LOGS=1 PG_CDC_APPLY_MODE=ordered $(CARGO) test --locked --workspace $(FEATURES) --test suite -- $(MAIN_PATHS)

bench: release tools
	@scripts/install-packages pgcopydb $(if $(filter /usr/lib/postgresql/%,$(PG_CONFIG)),postgresql-$(MAJOR)-pglogical)
	@'$(RELEASE)/bench' $(ONLY)

lint: packages
	@scripts/install-python '$(TOOLS)' lint
	'$(TOOLS)/python/bin/ruff' check --no-cache
	'$(TOOLS)/python/bin/ruff' format --no-cache --check tests
	$(CARGO) fmt --all --check
	$(CARGO) clippy --locked --workspace $(FEATURES) --all-targets -- --deny warnings

# Under sudo there is often no cargo on the PATH. Then what "make release" has built is installed.
install: $(if $(shell command -v '$(CARGO)'),release)
	@test -f '$(RELEASE)/extension/pg_cdc.so' || { echo 'cargo is not on the PATH: run "make release" as yourself first' >&2; exit 1; }
	install -D -m 755 -t "$(DESTDIR)$$('$(PG_CONFIG)' --pkglibdir)" '$(RELEASE)/extension/pg_cdc.so'
	install -D -m 644 -t "$(DESTDIR)$$('$(PG_CONFIG)' --sharedir)/extension" \
		'$(RELEASE)/extension/'*.control '$(RELEASE)/extension/'*.sql
	install -D -m 755 -t '$(DESTDIR)$(PREFIX)/bin' '$(RELEASE)/pgcdc'

clean:
	$(CARGO) clean
