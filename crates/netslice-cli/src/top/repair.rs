//! Summarises a gateway's counters of loss repair (FEC) and deduplication.

use netslice::Summary;
use netslice::units::si;

/// Returns `None` for a tool that has neither.
pub fn line(before: &Summary, now: &Summary) -> Option<String> {
    let count = |all: &Summary, name: &str| all.account.counters.get(name).copied().unwrap_or(0);
    let delta = |name| count(now, name).saturating_sub(count(before, name)) as f64;
    let percent = |part: f64, whole| format!("{:.2}%", 100.0 * part / f64::max(delta(whole), 1.0));
    let has = |name| now.account.counters.contains_key(name);
    let mut parts = Vec::new();
    if has("expected") {
        let before_repair = percent(delta("repaired") + delta("unrepaired"), "expected");
        let after_repair = percent(delta("unrepaired"), "expected");
        parts.push(format!("loss {before_repair} before repair and {after_repair} after"));
    }
    if has("overhead_bytes") {
        parts.push(format!("overhead {}", percent(delta("overhead_bytes"), "data_bytes")));
    }
    if has("saved_bytes") {
        let saved = delta("saved_bytes");
        parts.push(format!("saved {} ({})", si(saved, "B"), percent(saved, "data_bytes")));
    }
    if parts.is_empty() { None } else { Some(parts.join(", ")) }
}
