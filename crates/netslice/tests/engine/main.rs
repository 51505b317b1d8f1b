//! How the engine behaves. None of this needs root, and all but `threads` runs in virtual time.

mod backpressure;
mod flow_offload;
mod harness;
mod lifecycle;
mod mappings;
mod remaps;
mod support;
mod threads;
