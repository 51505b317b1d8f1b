//! The real binary and the library, between real namespaces. Test names start with the field test
//! that they stand for; `docs/testing.md` lists those.

#[macro_use]
mod support;

mod allocation;
mod command_line;
mod devices;
mod host;
mod library;
mod offloads;
mod privileges;
mod rings;
