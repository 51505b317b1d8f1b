//! `netslice demo gateway`, and the pair of gateways that `netslice demo wan` uses too.

use crate::own::{start, summary};
use netslice::units::si;
use netslice_apps::gateway::key_file;
use netslice_lab::{Line, Process, Sites, transfer};
use serde_json::{Value, json};
use std::io;
use std::path::Path;

const TRANSFER: usize = 128 << 20;
/// The routes for a memif WAN, which stands in for a veth pair when we may not load BPF programs.
pub const ROUTES_OVER_MEMORY: &str =
    "198.18.1.0/24 via 198.18.1.9 dev 1\nneigh 198.18.1.9 dev 1 lladdr 02:00:00:00:00:09";

const PICTURE: &str = "\
Four private network namespaces, which vanish when the demo ends:

    host A             site A                  site B             host B
   [ TCP ]──veth──[ netslice gateway ]══ESP══[ netslice gateway ]──veth──[ TCP ]
";

/// Starts a gateway at each site with new keys, and waits for the tunnel. `describe` returns a
/// side's site file without the keys, and its flags.
pub fn start_pair(
    sites: &Sites,
    folder: &Path,
    describe: impl Fn(usize) -> (String, String),
) -> io::Result<Vec<Process>> {
    let folder = tempfile::tempdir_in(folder)?;
    let file = |side: usize, ending: &str| folder.path().join(format!("{side}.{ending}"));
    let mut public_keys = Vec::new();
    for side in 0..2 {
        public_keys.push(key_file::generate(&file(side, "key")).map_err(io::Error::other)?);
    }
    let mut gateways = Vec::new();
    for side in 0..2 {
        let (text, flags) = describe(side);
        let peer = public_keys[1 - side];
        let keys = format!("private_key_file = \"{side}.key\"\npeer_public_key = \"{peer}\"\n");
        std::fs::write(file(side, "toml"), text + &keys)?;
        let arguments = format!("gateway {} {flags}", file(side, "toml").display());
        gateways.push(start(Some(&sites.gateways[side]), &arguments)?);
    }
    sites.await_connectivity()?;
    Ok(gateways)
}

pub fn run(sites: &Sites, has_bpf: bool) -> io::Result<Value> {
    show!("{PICTURE}");
    let folder = tempfile::tempdir()?;
    let routes = folder.path().join("routes");
    std::fs::write(&routes, if has_bpf { "" } else { ROUTES_OVER_MEMORY })?;
    let describe = |side: usize| {
        let role = ["server", "client"][side];
        let memif = format!("memif:{}/wan,role={role}", folder.path().display());
        let wan = if has_bpf { "wan" } else { &memif };
        let text =
            format!("lan = \"lan\"\nwan = \"{wan}\"\n\n[[tunnel]]\n{}", sites.tunnel(side, 0));
        if side == 0 {
            show!("1. Site A's file, less the two lines with its keys:\n");
            for line in text.lines() {
                show!("   {line}");
            }
        }
        (text, format!("--routes {} --duration 120s", routes.display()))
    };
    let gateways = start_pair(sites, folder.path(), describe)?;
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
    if !has_bpf {
        show!("\nThe WAN was shared memory. As root it would be a veth pair.");
    }
    Ok(
        json!({ "tcp": { "bytes": TRANSFER, "bits_per_second": bits_per_second }, "gateways": gateways }),
    )
}
