//! The libpcap drop-in. It is preloaded, takes the calls about names such as `pipe:a`, and leaves
//! all others to the system's libpcap. `docs/libpcap.md` says how it differs.
//!
//! A handle of ours is a *dead* one of the system's, so every call that is not here works on it as
//! it is. Our own state is in static tables, which a late call or a signal handler always finds.
#![allow(unsafe_code)]

mod calls;
mod handle;
mod inject;
mod messages;
mod names;
mod read;
mod sockets;
mod system;
mod wire;
