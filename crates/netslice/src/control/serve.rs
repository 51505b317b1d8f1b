//! Answering one request of `ctl`.

use super::{Reply, Request};
use crate::engine::Engine;
use crate::engine::trace::{TraceAssembler, describe_step};
use crate::frame::probe::{MAX_TRACED, ProbeReader, Step, Subject};
use crate::sys::local;
use crate::{Error, ErrorKind, Filter, Result, Time};
use netslice_wire::capture::{Format, LinkType, MAX_RECORD};
use rustix::event::PollFlags;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

const MAX_REQUEST: u64 = 1 << 20;
/// The pause after a poll of the probes that found no events.
const IDLE_POLL_INTERVAL: Duration = Duration::from_millis(2);

/// Reads one request from a client, and sends the replies.
pub fn serve(engine: &Engine, mut stream: &UnixStream) {
    let mut line = String::new();
    let _ = stream.set_read_timeout(Some(Duration::from_secs(5)));
    let read = BufReader::new(stream.take(MAX_REQUEST)).read_line(&mut line);
    let is_owner = local::peer_user(stream)
        .is_ok_and(|user| user == 0 || user == rustix::process::geteuid().as_raw());
    let request = read.ok().and_then(|_| serde_json::from_str(&line).ok());
    let outcome = if !is_owner {
        Err(Error::new("the tool", "it belongs to another user")
            .with_kind(ErrorKind::PermissionDenied))
    } else if let Some(request) = request {
        answer(engine, request, stream)
    } else {
        Err(Error::new("the tool", "it does not understand the request")
            .with_kind(ErrorKind::Unsupported)
            .fix("use the netslice that it was built with"))
    };
    send(&mut stream, &outcome.unwrap_or_else(Reply::Error), &[]);
}

/// Sends a reply and then `bytes`. Returns whether the client is still connected.
fn send(stream: &mut &UnixStream, reply: &Reply, bytes: &[u8]) -> bool {
    let line = serde_json::to_string(reply).unwrap_or_default() + "\n";
    stream.write_all(line.as_bytes()).is_ok() && stream.write_all(bytes).is_ok()
}

fn compile(expression: Option<String>) -> Result<Filter> {
    expression.map_or(Ok(Filter::everything()), |expression| Filter::new(&expression))
}

fn answer(engine: &Engine, request: Request, stream: &UnixStream) -> Result<Reply> {
    Ok(match request {
        Request::Stats => Reply::Stats(engine.sample()?.into()),
        Request::Health => Reply::Health(engine.status()),
        Request::Commands => Reply::Commands(list_commands(engine)),
        Request::Command { stage, words } => {
            let words: Vec<_> = words.iter().map(String::as_str).collect();
            Reply::Answers(engine.command(stage.as_deref(), &words)?)
        }
        Request::Map { stage, mapping } => Reply::Mapped(engine.remap(&stage, &mapping)?),
        Request::Trace { filter, count } => {
            trace(engine, compile(filter)?, count.min(MAX_TRACED), stream)?
        }
        Request::Capture { edge, filter, count } => {
            let edge = edge.map(|edge| engine.graph.find_edge(&edge)).transpose()?;
            let subject = edge.map_or(Subject::Drops, Subject::Edge);
            capture(engine, subject, compile(filter)?, count.unwrap_or(u64::MAX), stream)?
        }
        Request::Stop => {
            engine.stop();
            while !engine.has_ended(Duration::from_secs(3600)) {}
            Reply::Answers(Vec::new())
        }
    })
}

fn list_commands(engine: &Engine) -> Vec<[String; 3]> {
    let mut commands = Vec::new();
    for node in &engine.graph.nodes {
        for command in &node.needs.commands {
            commands.push([&node.name, command.usage, command.help].map(Into::into));
        }
    }
    commands
}

/// Runs a trace or capture, and returns how many events were lost.
///
/// `forward` sends the waiting events to the client, and is told whether this is its last call. It
/// returns how many events it found, or `None` to end the job.
fn run_probe(
    engine: &Engine,
    subject: Subject,
    filter: Filter,
    mut stream: &UnixStream,
    mut forward: impl FnMut(&mut ProbeReader, bool) -> Option<usize>,
) -> Result<u64> {
    let mut has_started = false;
    let mut pause = Duration::ZERO;
    engine.probe(subject, filter, |reader| {
        if !has_started {
            has_started = true;
            send(&mut stream, &Reply::Watching, &[]);
        }
        let client_has_left =
            local::wait(&[(stream.as_fd(), PollFlags::RDHUP)], Some(pause)).is_some();
        let last = client_has_left || reader.run_has_ended;
        let found = forward(reader, last);
        pause = if found == Some(0) { IDLE_POLL_INTERVAL } else { Duration::ZERO };
        found.is_some() && !last
    })
}

fn port_names(engine: &Engine) -> Vec<String> {
    let named = engine.graph.ports.iter().map(|port| port.name.clone());
    let unnamed = engine.port_set.ports.iter().skip(engine.port_set.named);
    named.chain(unnamed.map(|port| port.info.port.clone())).collect()
}

fn trace(engine: &Engine, filter: Filter, count: u16, mut stream: &UnixStream) -> Result<Reply> {
    let mut traces = TraceAssembler::default();
    let mut reported = std::collections::BTreeSet::new();
    let ports = port_names(engine);
    let lost = run_probe(engine, Subject::Trace(count), filter, stream, |reader, last| {
        let found = reader.read(|event, thread, bytes| traces.add(event, thread, bytes));
        let now = if last { Time::NEVER } else { Time::now() };
        for trace in traces.take_complete(now, &engine.graph, &ports) {
            reported.insert(trace.number);
            if !send(&mut stream, &Reply::Trace(trace), &[]) {
                return None;
            }
        }
        (reported.len() < count.into()).then_some(found)
    })?;
    Ok(Reply::Done { packets: reported.len() as u64, lost })
}

fn capture(
    engine: &Engine,
    subject: Subject,
    filter: Filter,
    max_packets: u64,
    mut stream: &UnixStream,
) -> Result<Reply> {
    let mut out = Vec::new();
    let mut packets = 0;
    let mut link_types = vec![LinkType::ETHERNET];
    Format::Pcapng.start(&mut out);
    Format::Pcapng.interface(link_types[0], MAX_RECORD as u32, &mut out);
    let lost = run_probe(engine, subject, filter, stream, |reader, last| {
        let found = reader.read(|event, _, bytes| {
            if packets == max_packets {
                return;
            }
            let link_type = event.record.link_type;
            let interface = match link_types.iter().position(|&known| known == link_type) {
                Some(interface) => interface,
                None => {
                    Format::Pcapng.interface(link_type, MAX_RECORD as u32, &mut out);
                    link_types.push(link_type);
                    link_types.len() - 1
                }
            };
            let start = out.len();
            let bytes = &bytes[..bytes.len().min(MAX_RECORD)];
            Format::Pcapng.record(interface as u32, event.record, bytes, &mut out);
            if matches!(event.step, Step::Dropped(..)) {
                let comment = describe_step(event.step, &engine.graph, &[]);
                Format::Pcapng.comment(start, &comment, &mut out);
            }
            packets += 1;
        });
        if last || packets == max_packets {
            Format::Pcapng.statistics(Time::now().as_nanos(), 0, reader.lost(), &mut out);
        }
        let sent = out.is_empty() || send(&mut stream, &Reply::Bytes(out.len()), &out);
        out.clear();
        (sent && packets < max_packets).then_some(found)
    })?;
    Ok(Reply::Done { packets, lost })
}
