# make demo [SQL=dump.sql]       show capture and replication on throw-away servers
# make demo LIVE=1               leave a shop running on such servers, to look at in the monitor
# make test [ONLY=name]          the tests, or those with the tag GROUP; with PG=16, 17 or 18 on that version, from conda-forge
# make test-all [PG=…]           every test on every version, or on the one named; docs/development.md lists its parts
# make soak [SEED=1 FAULTS=500]  random faults under load, and a full disk
# make bench [ONLY=name]         the main benchmarks of docs/performance.md, or with ONLY=all every one
# make lint                      rustfmt, clippy, ruff, mypy, Biome, tsc, the SQL's layers, cargo-deny, and dependencies that are not used
# make install [PG_CONFIG=…] [PREFIX=…] [DESTDIR=…]
# make package [PG_CONFIG=…]     .deb files, in target/packages

PG_CONFIG ?= /usr/lib/postgresql/15/bin/pg_config
PREFIX ?= /usr/local
CARGO ?= cargo
CARGO_TARGET_DIR ?= target
# Not in the checkout, which the user that runs the servers may be unable to reach.
SERVERS ?= /var/tmp/pg_cdc-servers-$(shell id -u)

override PG_CONFIG := $(or $(shell command -v '$(PG_CONFIG)'),$(PG_CONFIG))
export PG_CONFIG CARGO_TARGET_DIR
export PGRX_PG_CONFIG_PATH = $(PG_CONFIG)

VERSION := $(shell sed -n "s/^default_version = '\(.*\)'/\1/p" extension/pg_cdc.control)
# Not before a recipe needs it, since the package that has pg_config may be missing until then.
MAJOR = $(shell '$(PG_CONFIG)' --version | sed 's/^[^0-9]*\([0-9]*\).*/\1/')
FEATURES = --no-default-features --features pg_cdc/pg$(MAJOR),pgcdc/copy
DEBUG := $(CARGO_TARGET_DIR)/debug
RELEASE := $(CARGO_TARGET_DIR)/release
TOOLS := $(CARGO_TARGET_DIR)/tools
VERSIONS := $(CARGO_TARGET_DIR)/versions
PACKAGES := $(CARGO_TARGET_DIR)/packages
OTHERS := 16 17 18

# Debian's package of another's extension, where the server is Debian's.
debian_extension = $(if $(filter /usr/lib/postgresql/%,$(PG_CONFIG)),postgresql-$(MAJOR)-$(1))

# An extension's script is the files that its "order" lists.
script = $(addprefix $(1)/,$(shell grep '[.]sql$$' $(1)/order))

# Writes the scripts of extension $(1), whose files are in $(2), into $(3).  The last upgrade ends in today's routines and views.
define scripts
	@cat $(call script,$(2)) > '$(3)/$(1)--$(VERSION).sql'
	@sed -E -f scripts/routines.sed '$(3)/$(1)--$(VERSION).sql' >> '$(3)/$(notdir $(wildcard sql/upgrades/$(1)--*--$(VERSION).sql))'
endef

# Gathers the two extensions' files in $(2)/extension, with the library that was built in $(1).
define stage
	@rm -rf '$(2)/extension' && mkdir -p '$(2)/extension'
	@cp '$(1)/libpg_cdc.so' '$(2)/extension/pg_cdc.so'
	@cp extension/*.control $(wildcard sql/upgrades/*.sql) '$(2)/extension/'
	$(call scripts,pg_cdc,sql,$(2)/extension)
	$(call scripts,pg_cdc_sqlserver,sql/sqlserver,$(2)/extension)
endef

# Copies the binary $(1) to $(2) without its symbols, and keeps those in the folder "symbols".
define strip_symbols
	@install -d '$(RELEASE)/symbols' '$(dir $(2))'
	@objcopy --only-keep-debug '$(1)' '$(RELEASE)/symbols/$(notdir $(2)).debug'
	@objcopy --strip-unneeded --add-gnu-debuglink='$(RELEASE)/symbols/$(notdir $(2)).debug' '$(1)' '$(2)'
endef

# Installs the extension that is gathered in $(1) for the server of pg_config $(2), under the root $(3).
install_extension = { install -D -m 755 -t "$(3)$$('$(2)' --pkglibdir)" '$(1)/extension/pg_cdc.so' && \
	install -D -m 644 -t "$(3)$$('$(2)' --sharedir)/extension" '$(1)/extension/'*.control '$(1)/extension/'*.sql; }

# The variables make the pass, and each test's tags say whether it is for that pass: see tests/suite/tags.rs.
TESTS = PG_CDC_SHOW_LOGS=1 $(CARGO) test --locked --workspace $(FEATURES)
SUITE = $(TESTS) --test suite --
# From the command line only, since some shells set it.
GROUP =
export PG_CDC_GROUP = $(GROUP)

.PHONY: build build-for-demo release prerequisites tools object-stores debezium demo test test-thorough test-ordered test-remote test-versions \
	test-installed test-all soak reference freeze bench lint built install install-extension install-program package clean

# The tests' kept data folders may be of another release of the server.
build: prerequisites
	$(CARGO) build --locked --workspace $(FEATURES)
	$(call stage,$(DEBUG),$(DEBUG))
	@rm -rf '$(DEBUG)/clusters'

build-for-demo: prerequisites
	$(CARGO) build --locked -p pg_cdc -p pgcdc -p pg_cdc_tests --no-default-features --features pg_cdc/pg$(MAJOR) \
		--lib --bin pgcdc --bin demo
	$(call stage,$(DEBUG),$(DEBUG))

release: prerequisites
	$(CARGO) build --locked --workspace $(FEATURES) --release
	$(call stage,$(RELEASE),$(RELEASE))
	$(call strip_symbols,$(RELEASE)/libpg_cdc.so,$(RELEASE)/extension/pg_cdc.so)
	$(call strip_symbols,$(RELEASE)/pgcdc,$(RELEASE)/program/pgcdc)
	@rm -rf '$(RELEASE)/clusters'
	@echo $(MAJOR) >'$(RELEASE)/major'

# Another version of the server, and the extension for it.  Before 18 it finds our files only in its own folders.
server-%: prerequisites
	@scripts/install-server $* '$(SERVERS)/$*'
	PGRX_PG_CONFIG_PATH='$(SERVERS)/$*/bin/pg_config' $(CARGO) build --locked --package pg_cdc --no-default-features \
		--features pg$* --target-dir '$(VERSIONS)'
	$(call stage,$(VERSIONS)/debug,$(VERSIONS)/$*)
	@ln -sf '$(SERVERS)/$*/bin/pg_config' '$(VERSIONS)/$*/'
	@[ $* -ge 18 ] || $(call install_extension,$(VERSIONS)/$*,$(SERVERS)/$*/bin/pg_config,)

prerequisites:
	@scripts/install-packages

# The first two libraries are pgbouncer's.  MariaDB's core packages start no service.
tools: prerequisites
	@scripts/install-packages libevent-2.1-7 libc-ares2 $(call debian_extension,repack) $(call debian_extension,plpgsql-check)
	@scripts/install-packages mariadb-server-core mariadb-client-core libodbc2 odbc-mariadb odbc-postgresql libsqliteodbc
	@scripts/install-packages kcat jq chromium chromium-driver
	@scripts/unpack-tools '$(TOOLS)'
	@scripts/install-python '$(TOOLS)' peers

object-stores: tools
	@scripts/install-python '$(TOOLS)' stores
	@command -v npm >/dev/null || scripts/install-packages npm
	@test -x '$(TOOLS)/node_modules/.bin/azurite-blob' || npm install --silent --no-save --prefix '$(TOOLS)' azurite@3.33.0
	@test -x '$(TOOLS)/seaweedfs/bin/weed' || \
		micromamba create --quiet --yes --prefix '$(abspath $(TOOLS))/seaweedfs' --override-channels --channel conda-forge seaweedfs=4.18

debezium:
	@command -v java >/dev/null || scripts/install-packages default-jre-headless
	@scripts/install-python '$(TOOLS)/debezium' debezium

# Once all has been built, building less would only build again.
demo: $(if $(wildcard $(DEBUG)/bench),build,build-for-demo)
	@'$(DEBUG)/demo' $(if $(LIVE),--live,$(if $(SQL),"$$SQL"))

ifneq ($(filter-out 15 $(OTHERS),$(PG)),)
$(error PG must be one of 15 $(OTHERS))
else ifeq ($(filter $(OTHERS),$(PG)),)
test: build tools
	PG_CDC_QUICK=1 $(if $(ONLY)$(GROUP),$(SUITE) $(ONLY),$(TESTS))

test-all: test-thorough test-ordered test-remote $(if $(PG),,test-versions test-installed)
else
test: build tools server-$(PG)
	PG_CDC_QUICK=1 PG_CDC_SERVER=$(PG) $(SUITE) $(ONLY)

test-all: build tools server-$(PG)
	PG_CDC_SERVER=$(PG) $(SUITE) $(ONLY)
endif

test-thorough: build object-stores debezium
	PG_CDC_THOROUGH=1 $(if $(ONLY)$(GROUP),$(SUITE) $(ONLY),$(TESTS))

test-ordered: build tools
	PG_CDC_QUICK=1 PG_CDC_APPLY_MODE=ordered $(SUITE) $(ONLY)

test-remote: build tools
	PG_CDC_PUBLISHER=superuser $(SUITE) $(ONLY)
	PG_CDC_PUBLISHER=limited $(SUITE) $(ONLY)

test-versions: build tools $(addprefix server-,$(OTHERS))
	PG_CDC_GROUP=TwoVersions $(SUITE)
	$(foreach major,$(OTHERS),PG_CDC_SERVER=$(major) $(SUITE) $(ONLY) &&) true

test-installed: build package
	packaging/check '$(PACKAGES)' env $(SUITE) --exact manual::the_readme

soak: build
	PG_CDC_GROUP=Soak PG_CDC_SEED=$(or $(SEED),1) PG_CDC_FAULTS=$(or $(FAULTS),500) \
		$(CARGO) test --locked --workspace $(FEATURES) --test suite -- --nocapture --test-threads=1 $(ONLY)

reference: build
	PG_CDC_REWRITE=1 $(SUITE) --exact manual::the_reference_is_current

freeze: build
	PG_CDC_GROUP=Freeze $(SUITE)

bench: release tools debezium
	@scripts/install-packages pgcopydb pgloader $(call debian_extension,pglogical)
	@scripts/install-python '$(TOOLS)/loaders' loaders
	@'$(RELEASE)/bench' $(ONLY)

lint: prerequisites
	@scripts/install-python '$(TOOLS)' lint
	'$(TOOLS)/python/bin/ruff' check --no-cache . scripts/check-sql
	'$(TOOLS)/python/bin/ruff' format --no-cache --check tests scripts/check-sql
	'$(TOOLS)/python/bin/mypy' --strict --cache-dir /dev/null scripts/check-sql
	scripts/check-sql
	scripts/check-assets '$(TOOLS)'
	$(CARGO) fmt --all --check
	$(CARGO) clippy --locked --workspace $(FEATURES) --all-targets -- --deny warnings
	@scripts/install-cargo-tools '$(TOOLS)'
	'$(TOOLS)/cargo/bin/cargo-deny' --locked check licenses sources
	'$(TOOLS)/cargo/bin/cargo-machete' protocol fail_points extension client tests

install: install-extension install-program

# Under sudo there is often no cargo on the PATH. Then what "make release" has built is installed.
built: $(if $(shell command -v '$(CARGO)'),release)
	@test -f '$(RELEASE)/extension/pg_cdc.so' || { echo 'cargo is not on the PATH: run "make release" as yourself first' >&2; exit 1; }

install-extension: built
	@grep -qx $(MAJOR) '$(RELEASE)/major' || { echo 'it was not built for PostgreSQL $(MAJOR): give PG_CONFIG as you did then' >&2; exit 1; }
	$(call install_extension,$(RELEASE),$(PG_CONFIG),$(DESTDIR))

install-program: SHARE = $(DESTDIR)$(PREFIX)/share
install-program: built
	install -D -m 755 -t '$(DESTDIR)$(PREFIX)/bin' '$(RELEASE)/program/pgcdc'
	install -d '$(SHARE)/man/man1' '$(SHARE)/bash-completion/completions' '$(SHARE)/zsh/vendor-completions' '$(SHARE)/fish/vendor_completions.d'
	umask 022; '$(RELEASE)/pgcdc' man '$(SHARE)/man/man1'
	umask 022; '$(RELEASE)/pgcdc' completions bash >'$(SHARE)/bash-completion/completions/pgcdc'
	umask 022; '$(RELEASE)/pgcdc' completions zsh >'$(SHARE)/zsh/vendor-completions/_pgcdc'
	umask 022; '$(RELEASE)/pgcdc' completions fish >'$(SHARE)/fish/vendor_completions.d/pgcdc.fish'

# The units run as the user that postgresql-common makes.
package: release
	@rm -rf '$(PACKAGES)'
	$(MAKE) --old-file=built install-extension DESTDIR='$(PACKAGES)/extension'
	$(MAKE) --old-file=built install-program DESTDIR='$(PACKAGES)/program' PREFIX=/usr
	install -D -m 644 -t '$(PACKAGES)/program/lib/systemd/system' packaging/*.service
	install -D -m 644 -t '$(PACKAGES)/program/usr/share/doc/pgcdc/docs' docs/*.md docs/*.png
	install -m 644 -t '$(PACKAGES)/program/usr/share/doc/pgcdc' README.md CHANGELOG.md
	cd client/monitor/assets && cp --parents vendor/*/LICENSE '$(abspath $(PACKAGES))/program/usr/share/doc/pgcdc'
	gzip -9n '$(PACKAGES)/program/usr/share/man/man1/'*
	packaging/build-deb '$(PACKAGES)' '$(PACKAGES)/extension' postgresql-$(MAJOR)-pg-cdc $(VERSION) \
		"$$(packaging/server-dependency $(MAJOR))" 'change data capture and transactional replication for PostgreSQL $(MAJOR)'
	packaging/build-deb '$(PACKAGES)' '$(PACKAGES)/program' pgcdc $(VERSION) 'ca-certificates, postgresql-common' \
		'the distribution agent, remote log reader and bulk copy of pg_cdc'

clean:
	$(CARGO) clean
