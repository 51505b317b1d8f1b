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

/// Gets what no program has asked for.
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
    let options = [("share", Some(socket)), ("share-mode", mode), ("share-group", group)];
    let given = options.into_iter().filter_map(|(key, value)| Some((key, value?)));
    let mut all = given.chain(user.into_iter().map(|user| ("share-user", user)));
    let port = all.try_fold(port, |port, (key, value)| port.with(key, value))?;
    flags.report(&flags.run(&[port], |_| Share)?, &Nothing {})
}
