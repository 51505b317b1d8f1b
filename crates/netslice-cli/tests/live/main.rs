//! The real binary and the library, between real namespaces. Test names start with the field test
//! that they stand for; `docs/testing.md` lists those.

#[macro_use]
mod support;

mod allocation;
mod captures;
mod choosing;
mod command_line;
mod devices;
mod diagnosis;
mod files;
mod host;
mod library;
mod offloads;
mod privileges;
mod replay;
mod rings;
