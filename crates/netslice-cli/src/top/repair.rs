//! What a gateway's counters say about its long links.

use netslice::Summary;
use netslice::units::si;

/// `None` for a tool without loss repair and deduplication.
pub fn line(before: &Summary, now: &Summary) -> Option<String> {
    let count = |all: &Summary, name: &str| all.account.counters.get(name).copied().unwrap_or(0);
    let grown = |name| count(now, name).saturating_sub(count(before, name)) as f64;
    let percent = |part: f64, whole| format!("{:.2}%", 100.0 * part / f64::max(grown(whole), 1.0));
    let has = |name| now.account.counters.contains_key(name);
    let parts = [
        has("expected").then(|| {
            let [all, left] = [grown("repaired") + grown("unrepaired"), grown("unrepaired")]
                .map(|lost| percent(lost, "expected"));
            format!("loss {all} before repair and {left} after")
        }),
        has("overhead_bytes")
            .then(|| format!("overhead {}", percent(grown("overhead_bytes"), "data_bytes"))),
        has("saved_bytes").then(|| {
            let saved = grown("saved_bytes");
            format!("saved {} ({})", si(saved, "B"), percent(saved, "data_bytes"))
        }),
    ];
    parts.into_iter().flatten().reduce(|line, part| format!("{line}, {part}"))
}
