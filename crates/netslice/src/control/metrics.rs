//! `--metrics`: a minimal HTTP server for the summary, in Prometheus's text exposition format.

use crate::Offloaded;
use crate::base::text::printable_name;
use crate::engine::Engine;
use crate::{Health, PortSummary, ReplicaSummary, StageSummary, Status, Summary, ThreadSummary};
use std::collections::BTreeMap;
use std::fmt::{Display, Write as _};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

const MAX_REQUEST: usize = 8192;
const CLIENT_TIMEOUT: Duration = Duration::from_secs(5);

/// Answers one HTTP request.
pub fn serve(engine: &Engine, mut stream: &TcpStream) {
    let mut request = [0; MAX_REQUEST];
    let mut len = 0;
    let started = Instant::now();
    let is_complete =
        |head: &[u8]| head.ends_with(b"\n\n") || head.windows(4).any(|four| four == b"\r\n\r\n");
    while !is_complete(&request[..len]) {
        let remaining = CLIENT_TIMEOUT.saturating_sub(started.elapsed());
        // A timeout of zero is an error, which ends a client that has used up its time.
        if stream.set_read_timeout(Some(remaining)).is_err() {
            return;
        }
        let Ok(more @ 1..) = stream.read(&mut request[len..]) else { return };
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
    let _ = stream.set_write_timeout(Some(CLIENT_TIMEOUT));
    let response = if method == b"HEAD" { head } else { head + &body };
    let _ = stream.write_all(response.as_bytes());
}

type Labels<'a> = Vec<(&'a str, String)>;

/// The response body so far.
struct Exposition(String);

impl Exposition {
    /// Appends a metric family. A name that ends in `_total` is a counter, and any other is a
    /// gauge.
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

fn render(summary: &Summary) -> String {
    let mut page = Exposition(String::new());
    render_totals(&mut page, summary);
    render_ports(&mut page, &summary.ports);
    render_threads(&mut page, &summary.threads);
    render_stages(&mut page, &summary.stages);
    page.0
}

fn render_totals(page: &mut Exposition, summary: &Summary) {
    let Summary { cpu_seconds, account, .. } = summary;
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
    let Offloaded { forwarded, dropped, to_host, flows } = account.offloaded;
    let actions = [("forward", forwarded), ("drop", dropped), ("host", to_host)];
    page.family(
        "offloaded_packets_total",
        "Frames that the kernel handled for a stage.",
        actions.map(|(action, count)| (vec![("action", action.to_owned())], count)),
    );
    page.family("offloaded_flows", "Flows that the kernel has.", [(vec![], flows)]);
    let reasons =
        account.dropped.iter().map(|(reason, count)| (vec![("reason", reason.clone())], count));
    page.family("dropped_packets_total", "Frames dropped, by reason.", reasons);
}

fn render_ports(page: &mut Exposition, ports: &[PortSummary]) {
    let mut port_metric = |name, help, value: fn(&PortSummary) -> Option<u64>| {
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
    port_metric("port_received_packets_total", "Frames taken from the port.", |port| {
        Some(port.counts.received)
    });
    port_metric("port_sent_packets_total", "Frames that the port accepted.", |port| {
        Some(port.counts.sent)
    });
    port_metric("port_received_bytes_total", "Bytes taken, without FCS.", |port| {
        Some(port.counts.received_bytes)
    });
    port_metric("port_sent_bytes_total", "Bytes sent, without FCS.", |port| {
        Some(port.counts.sent_bytes)
    });
    port_metric("port_missed_packets_total", "Frames lost before netslice saw them.", |port| {
        Some(port.counts.missed)
    });
    port_metric("port_carrier", "1 while the link is up.", |port| Some(port.carrier.into()));
    port_metric("port_lent_buffers", "Buffers that are with a peer.", |port| {
        Some(port.peers?.lent)
    });
}

fn render_threads(page: &mut Exposition, threads: &[ThreadSummary]) {
    let mut thread_metric = |name, help, value: fn(&ThreadSummary) -> u64| {
        page.family(
            name,
            help,
            threads.iter().map(|thread| (vec![("thread", thread.thread.clone())], value(thread))),
        );
    };
    thread_metric(
        "thread_received_packets_total",
        "Frames that a slice took from its queues.",
        |thread| thread.account.received,
    );
    thread_metric(
        "thread_sent_packets_total",
        "Frames that a slice's queues accepted.",
        |thread| thread.account.sent,
    );
}

fn render_stages(page: &mut Exposition, stages: &[StageSummary]) {
    let replicas = || {
        stages.iter().flat_map(|stage| {
            let labels =
                |index: usize| vec![("stage", stage.name.clone()), ("replica", index.to_string())];
            stage.replicas.iter().enumerate().map(move |(index, replica)| (labels(index), replica))
        })
    };
    let mut replica_metric = |name, help, value: fn(&ReplicaSummary) -> f64| {
        page.family(name, help, replicas().map(|(labels, replica)| (labels, value(replica))));
    };
    replica_metric("stage_received_packets_total", "Frames that a replica was given.", |replica| {
        replica.received as f64
    });
    replica_metric("stage_sent_packets_total", "Frames that a replica sent on.", |replica| {
        replica.sent as f64
    });
    replica_metric(
        "stage_busy_seconds_total",
        "Time that a replica ran for, from samples.",
        |replica| replica.busy_seconds,
    );
    replica_metric("stage_queued_packets", "Frames in the fullest ring to a replica.", |replica| {
        replica.queued as f64
    });
    replica_metric("stage_active", "1 for a replica that gets frames.", |replica| {
        u8::from(replica.active).into()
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
}

fn render_status(status: &Status) -> String {
    let mut page = Exposition(String::new());
    let states = [Health::Healthy, Health::Degraded, Health::Failed]
        .map(|state| (vec![("state", state.to_string())], u8::from(state == status.health())));
    page.family("health", "1 for the state that `ctl health` gives.", states);

    // The format requires all samples of a metric to be together.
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
