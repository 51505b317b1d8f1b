//! Formats a run as tables: of rates for `top`, and of totals for `ctl stats`.

use super::advice;
use netslice::control::Instance;
use netslice::units::si;
use netslice::{ReplicaSummary, Summary};
use std::collections::BTreeMap;

/// Aligns rows in columns. The first and the last column are text, and those between are figures.
fn table(rows: Vec<Vec<String>>) -> String {
    let columns = rows.first().map_or(0, Vec::len);
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..columns).map(width).collect();
    let mut lines = Vec::new();
    for row in &rows {
        let mut cells = Vec::new();
        for (column, (text, &width)) in row.iter().zip(&widths).enumerate() {
            let is_text = column == 0 || column + 1 == columns;
            cells.push(if is_text { format!("{text:<width$}") } else { format!("{text:>width$}") });
        }
        lines.push(cells.join("  ").trim_end().to_owned());
    }
    lines.join("\n")
}

fn heading(names: &[&str]) -> Vec<Vec<String>> {
    vec![names.iter().map(|&name| name.into()).collect()]
}

/// The bits of `packets` frames with `bytes` in all, counting the FCS of each.
fn bits_with_fcs(packets: u64, bytes: u64) -> u64 {
    8 * (bytes + 4 * packets)
}

/// The difference between two summaries of a run.
struct Screen<'a> {
    before: &'a Summary,
    now: &'a Summary,
    per_second: bool,
}

impl Screen<'_> {
    /// Formats a counter's increase, as a rate or as a count.
    fn delta(&self, now: u64, before: Option<u64>, unit: &str) -> String {
        let more = now.saturating_sub(before.unwrap_or(0));
        if self.per_second {
            si(more as f64 / (self.now.seconds - self.before.seconds), unit)
        } else {
            more.to_string()
        }
    }

    /// In `top`, a long name is cut so that its figures fit 80 columns.
    fn name(&self, name: &str) -> String {
        const LONGEST: usize = 20;
        if !self.per_second || name.chars().count() <= LONGEST {
            return name.into();
        }
        name.chars().take(LONGEST - 1).chain(['…']).collect()
    }

    /// Formats each of the named counters that has increased.
    fn named_deltas(
        &self,
        now: &BTreeMap<String, u64>,
        before: Option<&BTreeMap<String, u64>>,
    ) -> Vec<String> {
        let old = |name| before.and_then(|before| before.get(name)).copied();
        let changed = now.iter().filter(|&(name, &count)| old(name).unwrap_or(0) < count);
        changed
            .map(|(name, &count)| {
                format!("{name} {}", self.delta(count, old(name), "/s").replace(" /s", "/s"))
            })
            .collect()
    }

    fn ports(&self) -> String {
        let mut rows = heading(&["PORT", "RECEIVED", "", "SENT", "", "MISSED", ""]);
        for (index, port) in self.now.ports.iter().enumerate() {
            let now = port.counts;
            let old = self.before.ports.get(index).map(|port| port.counts).unwrap_or_default();
            let volume = |bytes: u64, bits: u64, old_bits: u64| {
                if self.per_second {
                    self.delta(bits, Some(old_bits), "bit/s")
                } else {
                    si(bytes as f64, "B")
                }
            };
            rows.push(vec![
                self.name(&port.info.port),
                self.delta(now.received, Some(old.received), "pps"),
                volume(
                    now.received_bytes,
                    bits_with_fcs(now.received, now.received_bytes),
                    bits_with_fcs(old.received, old.received_bytes),
                ),
                self.delta(now.sent, Some(old.sent), "pps"),
                volume(
                    now.sent_bytes,
                    bits_with_fcs(now.sent, now.sent_bytes),
                    bits_with_fcs(old.sent, old.sent_bytes),
                ),
                self.delta(now.missed, Some(old.missed), "pps"),
                if port.carrier { "" } else { "no carrier" }.into(),
            ]);
        }
        table(rows)
    }

    fn threads(&self) -> String {
        let mut rows = heading(&["THREAD", "CPU", "RECEIVED", "SENT", "DROPPED"]);
        for (index, thread) in self.now.threads.iter().enumerate() {
            let old = self.before.threads.get(index).map(|thread| &thread.account);
            rows.push(vec![
                thread.thread.clone(),
                thread.cpus.to_string(),
                self.delta(thread.account.received, old.map(|old| old.received), "pps"),
                self.delta(thread.account.sent, old.map(|old| old.sent), "pps"),
                self.named_deltas(&thread.account.dropped, old.map(|old| &old.dropped)).join(", "),
            ]);
        }
        table(rows)
    }

    fn stages(&self) -> String {
        let mut rows =
            heading(&["STAGE", "THREAD", "IN", "OUT", "PER PACKET", "BUSY", "QUEUE", "COUNTS"]);
        for (index, stage) in self.now.stages.iter().enumerate() {
            for (number, replica) in stage.replicas.iter().enumerate() {
                if replica.active || !self.per_second {
                    rows.push(self.replica_row(index, number));
                }
            }
        }
        table(rows)
    }

    /// The row of replica `number` of stage `index`.
    fn replica_row(&self, index: usize, number: usize) -> Vec<String> {
        let stage = &self.now.stages[index];
        let now = &stage.replicas[number];
        let unstarted = ReplicaSummary::default();
        let old = self.before.stages.get(index).and_then(|stage| stage.replicas.get(number));
        let old = old.unwrap_or(&unstarted);

        // A generator receives nothing, so its cost is for each packet that it sends.
        let received = now.received - old.received;
        let packets = if received > 0 { received } else { now.sent - old.sent };
        let per_packet = if packets > 0 {
            si((now.busy_seconds - old.busy_seconds) / packets as f64, "s")
        } else {
            "-".into()
        };
        let queue_fill = (100 * now.queued).checked_div(now.queue_size);
        let dropped = self.named_deltas(&now.dropped, Some(&old.dropped));
        let mut counts: Vec<_> = dropped.iter().map(|text| format!("dropped: {text}")).collect();
        counts.extend(self.named_deltas(&now.counters, Some(&old.counters)));
        vec![
            self.name(&stage.name),
            if now.active { now.thread.clone() } else { "idle".into() },
            self.delta(now.received, Some(old.received), "pps"),
            self.delta(now.sent, Some(old.sent), "pps"),
            per_packet,
            format!("{:.0}%", 100.0 * advice::busy(self.before, self.now, index, number)),
            queue_fill.map_or("-".into(), |percent| format!("{percent}%")),
            counts.join(", "),
        ]
    }

    /// A line about what the kernel has done for the stages, if it has ever done anything.
    fn offloaded(&self) -> Option<String> {
        let [now, old] = [self.now, self.before].map(|summary| summary.account.offloaded);
        let line = format!(
            "offloaded: {} flows, forwarded {}, dropped {}, to the host {}",
            now.flows,
            self.delta(now.forwarded, Some(old.forwarded), "pps"),
            self.delta(now.dropped, Some(old.dropped), "pps"),
            self.delta(now.to_host, Some(old.to_host), "pps"),
        );
        (now.flows + now.total() > 0).then_some(line)
    }

    fn draw(&self, instance: &Instance, footer: String) -> String {
        let cpu = (self.now.cpu_seconds - self.before.cpu_seconds)
            / (self.now.seconds - self.before.seconds);
        let title = format!(
            "{} ({}), up {:.0} s, {:.0}% CPU",
            instance.name,
            instance.process,
            self.now.seconds,
            100.0 * cpu
        );
        let mut parts = vec![title, self.ports(), self.threads(), self.stages()];
        parts.extend(self.offloaded());
        for stage in &self.now.stages {
            let reason = stage.auto.as_ref().and_then(|auto| auto.reason.as_ref());
            parts.extend(reason.map(|it| format!("{} was last remapped because {it}", stage.name)));
        }
        parts.extend(super::repair::line(self.before, self.now));
        parts.push(footer);
        parts.join("\n\n")
    }
}

pub fn rates(instance: &Instance, before: &Summary, now: &Summary) -> String {
    let advice = advice::bottleneck(instance.process, before, now);
    Screen { before, now, per_second: true }
        .draw(instance, advice.unwrap_or("no stage is a bottleneck".into()))
}

pub fn totals(instance: &Instance, now: &Summary) -> String {
    Screen { before: &Summary::default(), now, per_second: false }
        .draw(instance, now.account.to_string())
}
