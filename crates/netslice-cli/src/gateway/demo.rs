//! `netslice demo gateway`, and the pair of gateways that `netslice demo wan` uses too.

use crate::own::{start, summary};
use netslice::units::si;
use netslice_apps::gateway::key_file;
use netslice_lab::{Line, Process, Sites, transfer};
use serde_json::{Value, json};
use std::io;

const TRANSFER: usize = 128 << 20;

const PICTURE: &str = "\
Four private network namespaces, which vanish when the demo ends:

    host A             site A                  site B             host B
   [ TCP ]──veth──[ netslice gateway ]══ESP══[ netslice gateway ]──veth──[ TCP ]
";

/// Starts a gateway at each site with new keys, and waits for the tunnel. `describe` returns a
/// side's site file without the keys.
pub fn start_pair(sites: &Sites, describe: impl Fn(usize) -> String) -> io::Result<Vec<Process>> {
    let folder = tempfile::tempdir()?;
    let file = |side: usize, ending: &str| folder.path().join(format!("{side}.{ending}"));
    let mut public_keys = Vec::new();
    for side in 0..2 {
        public_keys.push(key_file::generate(&file(side, "key")).map_err(io::Error::other)?);
    }
    let mut gateways = Vec::new();
    for side in 0..2 {
        let text = describe(side);
        let peer = public_keys[1 - side];
        let keys = format!("private_key_file = \"{side}.key\"\npeer_public_key = \"{peer}\"\n");
        std::fs::write(file(side, "toml"), text + &keys)?;
        let arguments = format!("gateway {} --duration 120s", file(side, "toml").display());
        gateways.push(start(Some(&sites.gateways[side]), &arguments)?);
    }
    sites.await_connectivity()?;
    Ok(gateways)
}

pub fn run(sites: &Sites) -> io::Result<Value> {
    show!("{PICTURE}");
    let describe = |side: usize| {
        let text = format!("lan = \"lan\"\nwan = \"wan\"\n\n[[tunnel]]\n{}", sites.tunnel(side, 0));
        if side == 0 {
            show!("1. Site A's file, less the two lines with its keys:\n");
            for line in text.lines() {
                show!("   {line}");
            }
        }
        text
    };
    let gateways = start_pair(sites, describe)?;
    let (client, server) = transfer::connect(&sites.line.a, &sites.line.b, Line::FAR[0])?;
    let bits_per_second =
        8.0 * TRANSFER as f64 / transfer::tcp(&client, &server, TRANSFER)?.as_secs_f64();
    let gateways =
        gateways.into_iter().map(|it| summary(it.stop()?)).collect::<io::Result<Vec<_>>>()?;
    show!("\n2. {} MiB of TCP with default offloads, under AES-128-GCM", TRANSFER >> 20);
    show!("   rate     {}, every byte checked", si(bits_per_second, "bit/s"));
    for (gateway, site) in gateways.iter().zip('A'..) {
        show!("   site {site}   {}", gateway.account);
    }
    Ok(
        json!({ "tcp": { "bytes": TRANSFER, "bits_per_second": bits_per_second }, "gateways": gateways }),
    )
}
