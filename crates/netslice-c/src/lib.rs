//! libnetslice. `include/netslice.h` describes each function, and what it asks of its pointers.
#![allow(unsafe_code)]

mod boundary;
mod context;
mod declared;
mod graph;
mod helpers;
mod loan;
mod names;
mod offload;
mod ports;
mod slice;
mod socket;
mod stage;
