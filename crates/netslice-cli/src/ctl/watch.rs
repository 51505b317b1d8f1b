//! `ctl trace` and `ctl capture`, which run until they have enough packets or are interrupted.

use netslice::control::{Instance, PacketTrace, Reply, Request, Session};
use netslice::{Error, Result, cli, units};
use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};

#[derive(clap::Args)]
pub struct Trace {
    /// Stop after this many packets, up to 10000
    #[arg(long, short, value_name = "N", default_value_t = 10, value_parser = clap::value_parser!(u16).range(1..=10_000))]
    count: u16,

    #[command(flatten)]
    selection: Selection,
}

#[derive(clap::Args)]
pub struct Capture {
    /// `drops`, or an edge by its start, such as eth0 or filter.1, or by both ends, such as "a -> b"
    edge: String,

    /// The pcapng file to write, or - for standard output
    #[arg(long, short, value_name = "FILE")]
    write: PathBuf,

    /// Stop after this many packets
    #[arg(long, short, value_name = "N", value_parser = units::count)]
    count: Option<u64>,

    #[command(flatten)]
    selection: Selection,
}

#[derive(clap::Args)]
struct Selection {
    /// Stop after this long, such as 5s
    #[arg(long, value_name = "TIME", value_parser = units::seconds)]
    duration: Option<Duration>,

    /// A filter expression, as for tcpdump [default: all packets]
    #[arg(value_name = "FILTER")]
    filter: Vec<String>,
}

impl Selection {
    fn filter(&self) -> Option<String> {
        (!self.filter.is_empty()).then(|| self.filter.join(" "))
    }

    /// Sends the request, and returns once the probes are in place. A thread ends the session on a
    /// signal or after the duration.
    fn start(&self, instance: &Instance, request: &Request) -> Result<Session> {
        let mut session = instance.ask(request, None)?;
        session.reply()?;
        cli::catch_signals()?;
        let end = session.stop_handle()?;
        let duration = self.duration;
        let started = Instant::now();
        std::thread::spawn(move || {
            while !cli::interrupted()
                && duration.is_none_or(|duration| started.elapsed() < duration)
            {
                std::thread::sleep(Duration::from_millis(10));
            }
            end();
        });
        Ok(session)
    }
}

/// Prints the count of packets from a session's last reply.
fn print_count(last: Reply, verb: &str) -> Result<()> {
    if let Reply::Done { packets, lost } = last {
        let lost = if lost > 0 {
            format!("; {lost} events came too fast to be kept")
        } else {
            String::new()
        };
        status!("{verb} {packets} packets{lost}");
    }
    Ok(())
}

impl Trace {
    pub fn run(&self, instance: &Instance, json: bool) -> Result<()> {
        let request = Request::Trace { filter: self.selection.filter(), count: self.count };
        let mut session = self.selection.start(instance, &request)?;
        status!("ready");
        loop {
            match session.reply()? {
                Reply::Trace(story) if json => show!("{}", serde_json::json!(story)),
                Reply::Trace(story) => print_trace(&story),
                last => return print_count(last, "traced"),
            }
        }
    }
}

fn print_trace(story: &PacketTrace) {
    show!("#{} {}", story.number, story.packet);
    for step in &story.steps {
        let change =
            step.packet.as_ref().map_or(String::new(), |packet| format!("  (now {packet})"));
        show!("  {:>10.1} µs  {:<10}{}{change}", step.microseconds, step.thread, step.event);
    }
}

impl Capture {
    pub fn run(&self, instance: &Instance) -> Result<()> {
        let edge = if self.edge == "drops" { None } else { Some(self.edge.clone()) };
        let request = Request::Capture { edge, filter: self.selection.filter(), count: self.count };
        // The request comes first, so that a refusal does not truncate an existing file.
        let mut session = self.selection.start(instance, &request)?;
        let failed = |error| Error::io(self.write.display(), "write it", &error);
        let mut file: Box<dyn Write> = match self.write.to_str() {
            Some("-") => Box::new(std::io::stdout().lock()),
            _ => Box::new(netslice::files::create_capture(&self.write).map_err(failed)?),
        };
        status!("ready");
        loop {
            match session.reply()? {
                Reply::Bytes(len) => {
                    file.write_all(&session.bytes(len)?).map_err(failed)?;
                    file.flush().map_err(failed)?;
                }
                last => return print_count(last, "captured"),
            }
        }
    }
}
