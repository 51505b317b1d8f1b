//! Answering one request of `ctl`.

use super::{Reply, Request};
use crate::engine::Engine;
use crate::engine::trace::{TraceAssembler, describe_step};
use crate::frame::probe::{FrameFilter, MAX_TRACED, ProbeJob, ProbeReader, Step, Subject};
use crate::sys::local;
use crate::{Error, Filter, Result, Time};
use netslice_wire::capture::{Format, LinkType, MAX_RECORD};
use rustix::event::PollFlags;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

const MAX_REQUEST: u64 = 1 << 20;
/// Between two looks at probes that had nothing.
const PAUSE: Duration = Duration::from_millis(2);

pub fn serve(engine: &Engine, mut stream: &UnixStream) {
    let mut line = String::new();
    let _ = stream.set_read_timeout(Some(Duration::from_secs(5)));
    let read = BufReader::new(stream.take(MAX_REQUEST)).read_line(&mut line);
    let is_owner = local::peer_user(stream)
        .is_ok_and(|user| user == 0 || user == rustix::process::geteuid().as_raw());
    let outcome = match read.ok().and_then(|_| serde_json::from_str(&line).ok()) {
        _ if !is_owner => Err(Error::new("the tool", "it belongs to another user")),
        Some(request) => answer(engine, request, stream),
        None => Err(Error::new("the tool", "it does not understand the request")
            .fix("use the netslice that it was built with")),
    };
    send(&mut stream, &outcome.unwrap_or_else(Reply::Error), &[]);
}

/// Returns whether the client is still there.
fn send(stream: &mut &UnixStream, reply: &Reply, bytes: &[u8]) -> bool {
    let line = serde_json::to_string(reply).unwrap_or_default() + "\n";
    stream.write_all(line.as_bytes()).and_then(|()| stream.write_all(bytes)).is_ok()
}

fn compile(expression: Option<String>) -> Result<FrameFilter> {
    let Some(expression) = expression else { return Ok(Box::new(|_| true)) };
    let filter = Filter::new(&expression)?;
    Ok(Box::new(move |frame| filter.matches(frame, frame.len())))
}

fn answer(engine: &Engine, request: Request, stream: &UnixStream) -> Result<Reply> {
    Ok(match request {
        Request::Stats => Reply::Stats(engine.sample()?.into()),
        Request::Health => Reply::Health(engine.status()),
        Request::Commands => {
            let all =
                engine.graph.nodes.iter().flat_map(|node| {
                    node.needs.commands.iter().map(move |command| (node, command))
                });
            Reply::Commands(
                all.map(|(node, command)| {
                    [&node.name, command.usage, command.help].map(Into::into)
                })
                .collect(),
            )
        }
        Request::Command { stage, words } => Reply::Answers(
            engine
                .command(stage.as_deref(), &words.iter().map(String::as_str).collect::<Vec<_>>())?,
        ),
        Request::Map { stage, mapping } => Reply::Mapped(engine.remap(&stage, &mapping)?),
        Request::Trace { filter, count } => {
            trace(engine, compile(filter)?, count.min(MAX_TRACED), stream)?
        }
        Request::Capture { edge, filter, count } => {
            let edge = edge.map(|edge| engine.graph.find_edge(&edge)).transpose()?;
            let job = ProbeJob::new(edge.map_or(Subject::Drops, Subject::Edge), compile(filter)?);
            capture(engine, job, count.unwrap_or(u64::MAX), stream)?
        }
        Request::Stop => {
            engine.stop();
            while !engine.has_ended(Duration::from_secs(3600)) {}
            Reply::Answers(Vec::new())
        }
    })
}

/// Calls `pass_on` with whether this is the last time, until it has had enough or the client has.
/// It returns how many events it found, or `None` to end.
fn follow(
    engine: &Engine,
    job: ProbeJob,
    mut stream: &UnixStream,
    mut pass_on: impl FnMut(&mut ProbeReader, bool) -> Option<usize>,
) -> Result<u64> {
    let mut greeted = false;
    let mut pause = Duration::ZERO;
    engine.probe(job, |watch| {
        if !std::mem::replace(&mut greeted, true) {
            send(&mut stream, &Reply::Watching, &[]);
        }
        let last = local::wait(&[(stream.as_fd(), PollFlags::RDHUP)], Some(pause)).is_some()
            || watch.run_has_ended;
        let found = pass_on(watch, last);
        pause = if found == Some(0) { PAUSE } else { Duration::ZERO };
        found.is_some() && !last
    })
}

fn port_names(engine: &Engine) -> Vec<String> {
    let named = engine.graph.ports.iter().map(|port| port.name.clone());
    named
        .chain(
            engine
                .port_set
                .ports
                .iter()
                .skip(engine.port_set.named)
                .map(|port| port.info.port.clone()),
        )
        .collect()
}

fn trace(
    engine: &Engine,
    filter: FrameFilter,
    count: u16,
    mut stream: &UnixStream,
) -> Result<Reply> {
    let mut traces = TraceAssembler::default();
    let mut told = std::collections::BTreeSet::new();
    let ports = port_names(engine);
    let lost =
        follow(engine, ProbeJob::new(Subject::Trace(count), filter), stream, |watch, last| {
            let found = watch.read(|event, thread, bytes| traces.add(event, thread, bytes));
            for trace in traces.take_complete(
                if last { Time::NEVER } else { Time::now() },
                &engine.graph,
                &ports,
            ) {
                told.insert(trace.number);
                send(&mut stream, &Reply::Trace(trace), &[]).then_some(())?;
            }
            (told.len() < count.into()).then_some(found)
        })?;
    Ok(Reply::Done { packets: told.len() as u64, lost })
}

fn capture(engine: &Engine, job: ProbeJob, most: u64, mut stream: &UnixStream) -> Result<Reply> {
    let mut out = Vec::new();
    let mut packets = 0;
    let mut links = vec![LinkType::ETHERNET];
    Format::Pcapng.start(&mut out);
    Format::Pcapng.interface(links[0], MAX_RECORD as u32, &mut out);
    let lost = follow(engine, job, stream, |watch, last| {
        let found = watch.read(|event, _, bytes| {
            if packets == most {
                return;
            }
            let link = links
                .iter()
                .position(|&link| link == event.record.link_type)
                .unwrap_or_else(|| {
                    Format::Pcapng.interface(event.record.link_type, MAX_RECORD as u32, &mut out);
                    links.push(event.record.link_type);
                    links.len() - 1
                });
            let comment = matches!(event.step, Step::Dropped(..))
                .then(|| describe_step(event.step, &engine.graph, &[]));
            let start = out.len();
            let bytes = &bytes[..bytes.len().min(MAX_RECORD)];
            Format::Pcapng.record(link as u32, event.record, bytes, &mut out);
            comment.inspect(|comment| Format::Pcapng.comment(start, comment, &mut out));
            packets += 1;
        });
        if last || packets == most {
            Format::Pcapng.statistics(Time::now().as_nanos(), 0, watch.lost(), &mut out);
        }
        let sent = out.is_empty() || send(&mut stream, &Reply::Bytes(out.len()), &out);
        out.clear();
        (sent && packets < most).then_some(found)
    })?;
    Ok(Reply::Done { packets, lost })
}
