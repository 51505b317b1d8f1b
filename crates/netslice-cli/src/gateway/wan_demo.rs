//! `netslice demo wan`

use super::demo::start_pair;
use crate::own::{start, summary};
use netslice::units::si;
use netslice_lab::{Line, Sites, transfer};
use rustix::net::sockopt::set_tcp_congestion;
use serde_json::{Value, json};
use std::io;

const LINK: &str = "--rate 100Mbit --delay 50ms --loss 1%";
const FEATURES: &str = "fec = \"auto\"";
const BOUND: &str = "--duration 120s";
/// The transfer without gateways is small, because it is slow.
const BARE_TRANSFER: usize = 1 << 20;
const REPAIRED_TRANSFER: usize = 32 << 20;

const PICTURE: &str = "\
Private network namespaces, which vanish when the demo ends:

   [ TCP ]───────────────────[ netslice wan ]───────────────────[ TCP ]
   [ TCP ]───[ gateway ]═════[ netslice wan ]═════[ gateway ]───[ TCP ]
";

/// Transfers `len` bytes with CUBIC, which most hosts use, and returns the bits per second.
fn goodput(Line { a, b, .. }: &Line, len: usize) -> io::Result<f64> {
    let (client, server) = transfer::connect(a, b, Line::FAR[0])?;
    set_tcp_congestion(&client, "cubic").or_else(|_| set_tcp_congestion(&client, "reno"))?;
    let rate = 8.0 * len as f64 / transfer::tcp(&client, &server, len)?.as_secs_f64();
    show!("   {} MiB at {}, every byte checked", len >> 20, si(rate, "bit/s"));
    Ok(rate)
}

pub fn run() -> io::Result<Value> {
    show!("{PICTURE}\n1. TCP over `netslice wan {LINK}`");
    let bare = Sites::without_gateways()?;
    let link = start(Some(&bare.line.middle), &format!("wan left right {LINK} {BOUND}"))?;
    bare.await_connectivity()?;
    let without = goodput(&bare.line, BARE_TRANSFER)?;
    summary(link.stop()?)?;

    show!("\n2. The same link between two gateways with {FEATURES}");
    let sites = Sites::bridged(1)?;
    let link = start(Some(&sites.line.middle), &format!("wan left right {LINK} {BOUND}"))?;
    let describe = |side| {
        format!("lan = 'lan'\nwan = 'wan'\n[[tunnel]]\n{}{FEATURES}\n", sites.tunnel(side, 0))
    };
    let gateways = start_pair(&sites, describe)?;
    let with = goodput(&sites.line, REPAIRED_TRANSFER)?;
    let gateways =
        gateways.into_iter().map(|it| summary(it.stop()?)).collect::<io::Result<Vec<_>>>()?;
    summary(link.stop()?)?;
    let count = |name| gateways.iter().filter_map(|it| it.account.counters.get(name)).sum::<u64>();
    let repaired = count("repaired");
    let lost = repaired + count("unrepaired");
    show!(
        "   {repaired} of {lost} lost packets were repaired, and TCP was {:.0} times as fast",
        with / without
    );
    Ok(json!({ "bits_per_second": { "bare": without, "repaired": with }, "gateways": gateways }))
}
