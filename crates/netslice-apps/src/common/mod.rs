//! What several appliances share. An appliance imports from here, and never from a sibling.

pub mod app_layer;
pub mod conntrack;
pub mod delay_line;
pub mod encapsulation;
pub mod esp;
pub mod eviction;
pub mod exchange;
pub mod firewall;
pub mod hold_queue;
pub mod listing;
pub mod live;
pub mod mix;
pub mod mss;
pub mod offload;
pub mod port_name;
pub mod prefix;
pub mod ranges;
pub mod reassembly;
pub mod rewrite;
pub mod routing;
pub mod schedule;
pub mod services;
pub mod streams;
pub mod test_traffic;
pub mod tool;

/// The frame check sequence, which sizes and bit rates count but frames do not hold.
pub const FCS: usize = 4;

/// The most entries that a command lists, since traffic waits meanwhile.
pub const MAX_LISTED: usize = 10_000;

pub fn no_such_command(words: &[&str]) -> netslice::Error {
    netslice::Error::new(format!("`{}`", words.join(" ")), "there is no such command")
        .fix("see `netslice ctl commands`")
}
