//! What a tool prints while it runs. A closed terminal or pipe never stops the packets.

use super::logger::{self, print_line};
use super::output::STDOUT;
use crate::base::text::printable_name;
use crate::units::si;
use crate::{Account, Running, StageSummary, Summary, ThreadSummary, printable};
use log::info;
use serde::Serialize;
use std::io;
use std::time::Duration;

/// The bytes of the Ethernet FCS, which bit rates include and byte counters do not.
const FCS: u64 = 4;

/// One line of JSON.
pub fn json_line(value: &impl Serialize) -> io::Result<String> {
    Ok(printable(serde_json::to_string(value)?) + "\n")
}

fn pluralise(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Logs each port's back end and mode, and where the slices and stages run.
pub fn log_setup<S: 'static>(running: &Running<S>) {
    for port in running.ports() {
        let name = printable_name(port.port.trim_end_matches(':'));
        info!("{name}: {} ({}), {}", port.backend, port.mode, pluralise(port.queues, "queue"));
        if running.engine.wants_timestamps
            && let Some(source) = &port.time_source
        {
            let source = match source.as_str() {
                "kernel" => "by the kernel, for each packet",
                "file" => "as recorded",
                _ => "by netslice, once for each batch",
            };
            info!("  timestamps: {source}");
        }
        for claim in &port.claims {
            info!("  claims {claim}");
        }
        for note in &port.notes {
            info!("  {note}");
        }
    }
    let plan = running.plan();
    let cpus: crate::slice::CpuSet =
        plan.slices.iter().flat_map(|slice| slice.u_peer.iter()).collect();
    let pages = if running.engine.huge_pages { "huge" } else { "small" };
    let slices = pluralise(plan.slices.len(), "slice");
    info!("{slices} on CPU {cpus} ({}), {pages} pages", plan.placement);
    for note in &plan.notes {
        info!("  {note}");
    }
    for line in running.engine.describe() {
        info!("{line}");
    }
}

/// Prints a JSON line for each thread, for `--interval`.
pub fn print_samples(summary: &Summary) {
    #[derive(Serialize)]
    struct Sample<'a> {
        slice: usize,
        seconds: f64,
        #[serde(flatten)]
        thread: &'a ThreadSummary,
    }
    for (slice, thread) in summary.threads.iter().enumerate() {
        if let Ok(line) = json_line(&Sample { slice, seconds: summary.seconds, thread }) {
            STDOUT.send_or_drop(line);
        }
    }
}

fn rate(packets: u64, bytes: u64, seconds: f64) -> String {
    let per_second = |count: u64| if seconds > 0.0 { count as f64 / seconds } else { 0.0 };
    let bits = 8 * (bytes + FCS * packets);
    format!("{}, {}", si(per_second(packets), "pps"), si(per_second(bits), "bit/s"))
}

pub fn print_summary(summary: &Summary) {
    let Summary { seconds, cpu_seconds, account, ports, stages, .. } = summary;
    print_line(format_args!("{seconds:.2} s, {cpu_seconds:.2} s of CPU"));
    for port in ports {
        let counts = port.counts;
        let received = rate(counts.received, counts.received_bytes, *seconds);
        let sent = rate(counts.sent, counts.sent_bytes, *seconds);
        let passed =
            port.passed.map_or(String::new(), |count| format!(", left {count} to the host"));
        let name = printable_name(port.info.port.trim_end_matches(':'));
        print_line(format_args!(
            "{name}: received {} ({received}), sent {} ({sent}){passed}",
            counts.received, counts.sent
        ));
    }
    if stages.len() > 1 {
        for stage in stages {
            print_stage(stage);
        }
    }
    print_line(account);
    if stages.len() == 1 {
        for (name, count) in &account.counters {
            print_line(format_args!("{name} {count}"));
        }
    }
}

/// Prints one line with the totals of a stage's replicas.
fn print_stage(stage: &StageSummary) {
    let mut received = 0;
    let mut sent = 0;
    let mut all = Account::default();
    for replica in &stage.replicas {
        received += replica.received;
        sent += replica.sent;
        all += &Account {
            dropped: replica.dropped.clone(),
            counters: replica.counters.clone(),
            ..Account::default()
        };
    }
    let dropped = all.dropped.iter().map(|(why, count)| format!(", dropped {count} ({why})"));
    let counted = all.counters.iter().map(|(name, count)| format!(", {name} {count}"));
    print_line(format_args!(
        "{}: in {received}, out {sent}{}",
        stage.name,
        dropped.chain(counted).collect::<String>()
    ));
}

/// The rate line, which is rewritten in place on a terminal.
#[derive(Default)]
pub struct LiveRate {
    last: Summary,
}

impl LiveRate {
    pub const PERIOD: Duration = Duration::from_secs(1);

    pub fn show(&mut self, now: Summary) {
        let seconds = now.seconds - self.last.seconds;
        if seconds < 0.9 * Self::PERIOD.as_secs_f64() {
            return;
        }
        let delta = |count: fn(&Summary) -> u64| count(&now).saturating_sub(count(&self.last));
        let received = delta(|all| all.account.received);
        let sent = delta(|all| all.account.sent);
        let received_bytes =
            delta(|all| all.ports.iter().map(|port| port.counts.received_bytes).sum());
        let sent_bytes = delta(|all| all.ports.iter().map(|port| port.counts.sent_bytes).sum());
        let dropped = delta(|all| all.account.total_dropped());
        let missed = delta(|all| all.account.missed);
        let mut line = format!(
            "in {}  out {}  dropped {dropped}  missed {missed}",
            rate(received, received_bytes, seconds),
            rate(sent, sent_bytes, seconds)
        );
        let offloaded = delta(|all| all.account.offloaded.total());
        if offloaded > 0 {
            line += &format!("  offloaded {}%", 100 * offloaded / received.max(offloaded));
        }
        if let Some(share) = now.ports.iter().find_map(|port| port.progress) {
            line = format!("{:.0}%  {line}", 100.0 * share);
        }
        logger::show_rate(&line);
        self.last = now;
    }
}
