//! A run as tables: of rates for `top`, and of totals for `ctl stats`.

use super::advice;
use netslice::control::Instance;
use netslice::units::si;
use netslice::{ReplicaSummary, Summary};
use std::collections::BTreeMap;

/// The first column and the last are text, and those between are figures.
fn table(rows: Vec<Vec<String>>) -> String {
    let columns = rows.first().map_or(0, Vec::len);
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..columns).map(width).collect();
    let line = |row: &Vec<String>| {
        let cell = |(column, (text, &width)): (usize, (&String, &usize))| match column {
            _ if column == 0 || column + 1 == columns => format!("{text:<width$}"),
            _ => format!("{text:>width$}"),
        };
        row.iter()
            .zip(&widths)
            .enumerate()
            .map(cell)
            .collect::<Vec<_>>()
            .join("  ")
            .trim_end()
            .to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

fn heading(names: &[&str]) -> Vec<Vec<String>> {
    vec![names.iter().map(|&name| name.into()).collect()]
}

struct Screen<'a> {
    before: &'a Summary,
    now: &'a Summary,
    per_second: bool,
}

impl Screen<'_> {
    fn grown(&self, now: u64, before: Option<u64>, unit: &str) -> String {
        let more = now.saturating_sub(before.unwrap_or(0));
        if self.per_second {
            si(more as f64 / (self.now.seconds - self.before.seconds), unit)
        } else {
            more.to_string()
        }
    }

    fn named(
        &self,
        now: &BTreeMap<String, u64>,
        before: Option<&BTreeMap<String, u64>>,
    ) -> Vec<String> {
        let old = |name| before.and_then(|before| before.get(name)).copied();
        let changed = now.iter().filter(|&(name, &count)| old(name).unwrap_or(0) < count);
        changed
            .map(|(name, &count)| {
                format!("{name} {}", self.grown(count, old(name), "/s").replace(" /s", "/s"))
            })
            .collect()
    }

    fn ports(&self) -> String {
        let mut rows = heading(&["PORT", "RECEIVED", "", "SENT", "", "MISSED", ""]);
        for (index, port) in self.now.ports.iter().enumerate() {
            let now = port.counts;
            let old = self.before.ports.get(index).map(|port| port.counts).unwrap_or_default();
            let volume = |packets: [u64; 2], bytes: [u64; 2]| {
                if self.per_second {
                    self.grown(
                        8 * (bytes[0] + 4 * packets[0]),
                        Some(8 * (bytes[1] + 4 * packets[1])),
                        "bit/s",
                    )
                } else {
                    si(bytes[0] as f64, "B")
                }
            };
            rows.push(vec![
                port.info.port.clone(),
                self.grown(now.received, Some(old.received), "pps"),
                volume([now.received, old.received], [now.received_bytes, old.received_bytes]),
                self.grown(now.sent, Some(old.sent), "pps"),
                volume([now.sent, old.sent], [now.sent_bytes, old.sent_bytes]),
                self.grown(now.missed, Some(old.missed), "pps"),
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
                self.grown(thread.account.received, old.map(|old| old.received), "pps"),
                self.grown(thread.account.sent, old.map(|old| old.sent), "pps"),
                self.named(&thread.account.dropped, old.map(|old| &old.dropped)).join(", "),
            ]);
        }
        table(rows)
    }

    fn stages(&self) -> String {
        let mut rows = heading(&[
            "STAGE",
            "THREAD",
            "IN",
            "OUT",
            "PER PACKET",
            "BUSY",
            "QUEUE",
            "DROPPED AND COUNTED",
        ]);
        for (index, stage) in self.now.stages.iter().enumerate() {
            for (number, now) in
                stage.replicas.iter().enumerate().filter(|(_, one)| one.active || !self.per_second)
            {
                let never = ReplicaSummary::default();
                let old = self
                    .before
                    .stages
                    .get(index)
                    .and_then(|stage| stage.replicas.get(number))
                    .unwrap_or(&never);
                let work = Some(now.received - old.received)
                    .filter(|&count| count > 0)
                    .unwrap_or(now.sent - old.sent);
                let dropped = self
                    .named(&now.dropped, Some(&old.dropped))
                    .into_iter()
                    .map(|text| format!("dropped: {text}"));
                rows.push(vec![
                    stage.name.clone(),
                    if now.active { now.thread.clone() } else { "idle".into() },
                    self.grown(now.received, Some(old.received), "pps"),
                    self.grown(now.sent, Some(old.sent), "pps"),
                    if work > 0 {
                        si((now.busy_seconds - old.busy_seconds) / work as f64, "s")
                    } else {
                        "-".into()
                    },
                    format!("{:.0}%", 100.0 * advice::busy(self.before, self.now, index, number)),
                    (100 * now.queued)
                        .checked_div(now.queue_size)
                        .map_or("-".into(), |share| format!("{share}%")),
                    dropped
                        .chain(self.named(&now.counters, Some(&old.counters)))
                        .collect::<Vec<_>>()
                        .join(", "),
                ]);
            }
        }
        table(rows)
    }

    fn draw(&self, instance: &Instance, last: String) -> String {
        let cpu = (self.now.cpu_seconds - self.before.cpu_seconds)
            / (self.now.seconds - self.before.seconds);
        let title = format!(
            "{} ({}), up {:.0} s, {:.0}% CPU",
            instance.name,
            instance.process,
            self.now.seconds,
            100.0 * cpu
        );
        let tables = [title, self.ports(), self.threads(), self.stages()];
        let parts =
            tables.into_iter().chain(super::repair::line(self.before, self.now)).chain([last]);
        parts.collect::<Vec<_>>().join("\n\n")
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
