//! The real binary and the library, between real namespaces. Test names start with the field test
//! that they stand for; `docs/testing.md` lists those.

#[macro_use]
mod support;

mod allocation;
mod appliances;
mod c_library;
mod captures;
mod channels;
mod choosing;
mod command_line;
mod devices;
mod diagnosis;
mod drop_in;
mod esp;
mod failover;
mod files;
mod gateway;
mod gateway_firewall;
mod gateway_guards;
mod gateway_subnets;
mod graphs;
mod host;
mod host_policy;
mod ids;
mod inside;
mod library;
mod long_links;
mod manual;
mod memif;
mod offloads;
mod operation;
mod other_users;
mod packages;
mod pipes;
mod privileges;
mod replay;
mod rings;
mod routing;
mod services;
mod sharing;
mod site;
mod soak;
mod split;
mod stored_files;
mod translation;
mod tunnels;
mod wan;
