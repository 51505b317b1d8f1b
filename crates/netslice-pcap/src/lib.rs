//! The libpcap drop-in. It is loaded with `LD_PRELOAD`, serves the calls about names such as
//! `pipe:a`, and forwards all others to the system's libpcap. `docs/libpcap.md` lists the
//! differences.
//!
//! Each netslice handle is a *dead* handle of the system's libpcap (from `pcap_open_dead`), so any
//! function that is not interposed works on it unchanged. The drop-in's own state is in static
//! tables, which stay valid for late calls and signal handlers.
#![allow(unsafe_code)]

mod aliases;
mod calls;
mod handle;
mod inject;
mod loader;
mod messages;
mod names;
mod port;
mod read;
mod sockets;
mod system;
