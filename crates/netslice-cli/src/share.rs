//! `netslice share`

use netslice::cli::{Flags, Nothing};
use netslice::{Batch, Context, Needs, Offloads, PortSpec, Result, Stage};

#[derive(clap::Args)]
pub struct Args {
    /// The port to hold
    port: PortSpec,

    /// The socket that programs name as channel:SOCKET
    socket: String,

    /// The socket's permissions; a program needs to write to it [default: 600]
    #[arg(long, value_name = "OCTAL")]
    mode: Option<String>,

    /// The socket's group
    #[arg(long)]
    group: Option<String>,

    /// Admit only this user, besides our own and root; may be given several times
    #[arg(long)]
    user: Vec<String>,

    #[command(flatten)]
    flags: Flags,
}

/// Drops the frames that no channel's filter has matched. The port itself serves the channels.
struct Share;

impl Stage for Share {
    fn needs(&self) -> Needs {
        Needs::new().offloads(Offloads::SuperFrames).small_packets()
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        cx.discard_all(batch, "no_channel");
    }
}

pub fn run(Args { port, socket, mode, group, user, flags }: Args) -> Result<()> {
    let mut port = port.with("share", socket)?;
    if let Some(mode) = mode {
        port = port.with("share-mode", mode)?;
    }
    if let Some(group) = group {
        port = port.with("share-group", group)?;
    }
    for user in user {
        port = port.with("share-user", user)?;
    }
    let finished = flags.run(&[port], |_| Share)?;
    flags.report(&finished, &Nothing {})
}
