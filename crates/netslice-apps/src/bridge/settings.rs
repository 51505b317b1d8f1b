//! The flags and graph keys of the bridge.

/// How a bridge treats its frames.
#[derive(clap::Args)]
pub struct Settings {
    /// Exchange each frame's source and destination MAC
    #[arg(long)]
    pub swap_macs: bool,
}
