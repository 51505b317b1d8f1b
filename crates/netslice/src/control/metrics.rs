//! `--metrics`: the summary in Prometheus's text format, over as much HTTP as that takes.

use crate::base::text::printable_name;
use crate::engine::Engine;
use crate::{Health, PortSummary, ReplicaSummary, Status, Summary, ThreadSummary};
use std::collections::BTreeMap;
use std::fmt::{Display, Write as _};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

const MAX_REQUEST: usize = 8192;
const PATIENCE: Duration = Duration::from_secs(5);

pub fn serve(engine: &Engine, mut stream: &TcpStream) {
    let mut request = [0; MAX_REQUEST];
    let mut len = 0;
    let started = Instant::now();
    let has_all =
        |head: &[u8]| head.ends_with(b"\n\n") || head.windows(4).any(|four| four == b"\r\n\r\n");
    while !has_all(&request[..len]) {
        let left = stream.set_read_timeout(Some(PATIENCE.saturating_sub(started.elapsed())));
        let Ok(more @ 1..) = left.and_then(|()| stream.read(&mut request[len..])) else { return };
        len += more;
    }
    let mut words = request[..len].split(|byte| b" ?".contains(byte));
    let method = words.next().unwrap_or_default();
    let path = words.next().unwrap_or_default();
    let (status, body) = match (method, path) {
        (b"GET" | b"HEAD", b"/metrics") => match engine.sample() {
            Ok(summary) => ("200 OK", render(&summary) + &render_status(&engine.status())),
            Err(error) => ("503 Service Unavailable", format!("{error}\n")),
        },
        _ => ("404 Not Found", "ask for /metrics\n".into()),
    };
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {}\r\nConnection: close\r\n\r\n",
        body.len()
    );
    let _ = stream.set_write_timeout(Some(PATIENCE));
    let _ = stream.write_all((head + if method == b"HEAD" { "" } else { &body }).as_bytes());
}

type Labels<'a> = Vec<(&'a str, String)>;

struct Page(String);

impl Page {
    /// A name that ends in `_total` is a counter, and any other a gauge.
    fn family<'a, Value: Display>(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (Labels<'a>, Value)>,
    ) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let _ = writeln!(self.0, "# HELP netslice_{name} {help}\n# TYPE netslice_{name} {kind}");
        for (labels, value) in samples {
            let escape =
                |text: &str| printable_name(text).replace('\\', "\\\\").replace('"', "\\\"");
            let labels: Vec<_> =
                labels.iter().map(|(key, text)| format!("{key}=\"{}\"", escape(text))).collect();
            let labels =
                if labels.is_empty() { String::new() } else { format!("{{{}}}", labels.join(",")) };
            let _ = writeln!(self.0, "netslice_{name}{labels} {value}");
        }
    }
}

fn render(Summary { cpu_seconds, account, ports, stages, threads, .. }: &Summary) -> String {
    let mut page = Page(String::new());
    page.family(
        "cpu_seconds_total",
        "CPU time of the process since it was ready.",
        [(vec![], cpu_seconds)],
    );
    for (name, help, value) in [
        ("created_packets_total", "Frames that stages made, and segments.", account.created),
        ("consumed_packets_total", "Frames that ended here on purpose.", account.consumed),
        ("copied_packets_total", "Frames that a port had to copy.", account.copied),
        ("held_packets", "Frames that are in the graph.", account.held),
    ] {
        page.family(name, help, [(vec![], value)]);
    }
    let reasons =
        account.dropped.iter().map(|(reason, count)| (vec![("reason", reason.clone())], count));
    page.family("dropped_packets_total", "Frames dropped, by reason.", reasons);

    let mut of_ports = |name, help, value: fn(&PortSummary) -> Option<u64>| {
        let labels = |index: usize| {
            vec![("index", index.to_string()), ("port", ports[index].info.port.clone())]
        };
        page.family(
            name,
            help,
            ports
                .iter()
                .enumerate()
                .filter_map(|(index, port)| Some((labels(index), value(port)?))),
        );
    };
    of_ports("port_received_packets_total", "Frames taken from the port.", |port| {
        Some(port.counts.received)
    });
    of_ports("port_sent_packets_total", "Frames that the port accepted.", |port| {
        Some(port.counts.sent)
    });
    of_ports("port_received_bytes_total", "Bytes taken, without FCS.", |port| {
        Some(port.counts.received_bytes)
    });
    of_ports("port_sent_bytes_total", "Bytes sent, without FCS.", |port| {
        Some(port.counts.sent_bytes)
    });
    of_ports("port_missed_packets_total", "Frames lost before netslice saw them.", |port| {
        Some(port.counts.missed)
    });
    of_ports("port_carrier", "1 while the link is up.", |port| Some(port.carrier.into()));
    of_ports("port_lent_buffers", "Buffers that are with a peer.", |port| Some(port.peers?.lent));

    let mut of_threads = |name, help, value: fn(&ThreadSummary) -> u64| {
        page.family(
            name,
            help,
            threads.iter().map(|one| (vec![("thread", one.thread.clone())], value(one))),
        );
    };
    of_threads(
        "thread_received_packets_total",
        "Frames that a slice took from its queues.",
        |one| one.account.received,
    );
    of_threads("thread_sent_packets_total", "Frames that a slice's queues accepted.", |one| {
        one.account.sent
    });

    let replicas = || {
        stages.iter().flat_map(|stage| {
            let labels =
                |index: usize| vec![("stage", stage.name.clone()), ("replica", index.to_string())];
            stage.replicas.iter().enumerate().map(move |(index, replica)| (labels(index), replica))
        })
    };
    let mut of_replicas = |name, help, value: fn(&ReplicaSummary) -> f64| {
        page.family(name, help, replicas().map(|(labels, replica)| (labels, value(replica))));
    };
    of_replicas("stage_received_packets_total", "Frames that a replica was given.", |one| {
        one.received as f64
    });
    of_replicas("stage_sent_packets_total", "Frames that a replica sent on.", |one| {
        one.sent as f64
    });
    of_replicas("stage_busy_seconds_total", "Time that a replica ran for, from samples.", |one| {
        one.busy_seconds
    });
    of_replicas("stage_queued_packets", "Frames in the fullest ring to a replica.", |one| {
        one.queued as f64
    });
    of_replicas("stage_active", "1 for a replica that gets frames.", |one| {
        u8::from(one.active).into()
    });
    for (name, help, key) in [
        ("stage_dropped_packets_total", "Frames that a replica dropped, by reason.", "reason"),
        ("stage_events_total", "What a replica counted.", "counter"),
    ] {
        let each = replicas().flat_map(|(labels, replica)| {
            let counts = if key == "reason" { &replica.dropped } else { &replica.counters };
            counts.iter().map(move |(text, count)| {
                ([labels.clone(), vec![(key, text.clone())]].concat(), count)
            })
        });
        page.family(name, help, each);
    }
    page.0
}

fn render_status(status: &Status) -> String {
    let mut page = Page(String::new());
    let states = [Health::Healthy, Health::Degraded, Health::Failed]
        .map(|state| (vec![("state", state.to_string())], u8::from(state == status.health())));
    page.family("health", "1 for the state that `ctl health` gives.", states);

    // The format wants all samples of a metric together.
    let mut families = BTreeMap::<_, Vec<_>>::new();
    for gauge in &status.gauges {
        families.entry(&gauge.name).or_default().push(gauge);
    }
    for (name, gauges) in families {
        let samples = gauges.iter().map(|gauge| {
            let labels = gauge.labels.iter().map(|(key, text)| (key.as_str(), text.clone()));
            (labels.collect(), gauge.value)
        });
        page.family(name, &gauges[0].help, samples);
    }
    page.0
}
