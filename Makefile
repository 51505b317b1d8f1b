# `make && sudo make install`, or `make && make deb`. Only `make` itself runs cargo.
PREFIX ?= /usr/local
LIBDIR ?= $(PREFIX)/lib
BUILD ?= $(or $(CARGO_TARGET_DIR),target)/release

version := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
lib := $(DESTDIR)$(LIBDIR)
share := $(DESTDIR)$(PREFIX)/share
doc := $(share)/doc/netslice
units := $(DESTDIR)$(PREFIX)/lib/systemd/system
programs := $(BUILD)/netslice $(BUILD)/netslice-bench
put := install -D -m 644

.PHONY: all install deb

all:
	cargo build --release --locked

$(programs):
	$(error $@ is missing; run `make` first)

install: $(programs)
	install -D -t "$(DESTDIR)$(PREFIX)/bin" $(programs)
	$(put) $(BUILD)/libnetslice_c.so "$(lib)/libnetslice.so.0"
	ln -sf libnetslice.so.0 "$(lib)/libnetslice.so"
	$(put) $(BUILD)/libnetslice_c.a "$(lib)/libnetslice.a"
	$(put) $(BUILD)/libnetslice_pcap.so "$(lib)/libnetslice-pcap.so"
	$(put) -t "$(DESTDIR)$(PREFIX)/include" crates/netslice-c/include/netslice.h
	sed 's|@PREFIX@|$(PREFIX)|; s|@LIBDIR@|$(LIBDIR)|; s|@VERSION@|$(version)|' packaging/netslice.pc.in \
	    | $(put) /dev/stdin "$(lib)/pkgconfig/netslice.pc"
	for unit in netslice@.service netslice-gateway@.service; do \
	    sed '/^Exec/s|=netslice |=$(PREFIX)/bin/netslice |' packaging/$$unit \
	        | $(put) /dev/stdin "$(units)/$$unit" || exit; \
	done
	install -d "$(share)/man/man1"
	umask 022 && $< manual-pages "$(share)/man/man1"
	$< completions bash | $(put) /dev/stdin "$(share)/bash-completion/completions/netslice"
	$< completions zsh | $(put) /dev/stdin "$(share)/zsh/vendor-completions/_netslice"
	$< completions fish | $(put) /dev/stdin "$(share)/fish/vendor_completions.d/netslice.fish"
	$(put) -t "$(doc)" README.md LICENSE-*
	$(put) -t "$(doc)/docs" docs/*.md
	$(put) -t "$(doc)/docs/plots" docs/plots/*
	$(put) -t "$(doc)/examples" packaging/examples/* examples/*.conf $(filter-out %/Cargo.toml,$(wildcard examples/*.toml))
	$(put) -t "$(doc)/examples/c" examples/c/*

deb: $(programs)
	packaging/build-deb $(version) $(BUILD)
