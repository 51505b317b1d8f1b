//! The gateway against bare ciphers, and against other tunnels.

use super::appliances::loaded;
use super::tcp::{IPERF, iperf_on};
use crate::peers::{self, OPENSSL_CBC, vpn};
use crate::programs::start_gateways;
use crate::{Need, Rig, Row};
use netslice_lab::{Line, Process, Sites};
use ring::aead::{AES_128_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use std::io;
use std::process::Command;
use std::time::{Duration, Instant};

const WAYS: [&str; 2] = ["sealing", "opening"];
const CRYPTO_PERF: &str = "dpdk-test-crypto-perf";

/// ring on a batch of packets in place, without ESP's padding and trailer.
fn bare_cipher(rig: &Rig, len: usize, way: usize) -> io::Result<f64> {
    let measure = || {
        netslice::slice::CpuSet::from_iter([rig.cpu]).pin().ok()?;
        let key = LessSafeKey::new(UnboundKey::new(&AES_128_GCM, &[7; 16]).ok()?);
        let mut packets = vec![(vec![0; len], [0; 16]); 64];
        let nonce = || Nonce::assume_unique_for_key([1; 12]);
        let data = Aad::from([2; 12]);
        let mut times = [Duration::ZERO; 2];
        let mut count = 0;
        while times[0] + times[1] < rig.window {
            let started = Instant::now();
            for (bytes, tag) in &mut packets {
                tag.copy_from_slice(
                    key.seal_in_place_separate_tag(nonce(), data, bytes).ok()?.as_ref(),
                );
            }
            let middle = Instant::now();
            for (bytes, tag) in &mut packets {
                key.open_in_place_separate_tag(nonce(), data, (*tag).into(), bytes, 0..).ok()?;
            }
            times = [times[0] + (middle - started), times[1] + middle.elapsed()];
            count += packets.len();
        }
        Some(8.0 * (len * count) as f64 / times[way].as_secs_f64() / 1e9)
    };
    let rate = std::thread::scope(|scope| scope.spawn(measure).join());
    rate.ok().flatten().ok_or_else(|| io::Error::other("the cipher failed"))
}

fn dpdk(rig: &Rig, len: usize, way: usize) -> io::Result<f64> {
    let arguments = format!(
        "{} -m 1024 --lcores 0@{},1@{} --vdev crypto_aesni_mb -- --ptest throughput --silent --csv-friendly \
         --devtype crypto_aesni_mb --optype aead --aead-algo aes-gcm --aead-op {} --aead-key-sz 16 \
         --aead-iv-sz 12 --aead-aad-sz 8 --digest-sz 16 --buffer-sz {len} --total-ops 1000000 \
         --burst-sz 32 --pool-sz 1024",
        peers::DPDK_ALONE,
        rig.hosts_cpu,
        rig.cpu,
        ["encrypt", "decrypt"][way]
    );
    let mut command = Command::new(CRYPTO_PERF);
    command.env("RUNTIME_DIRECTORY", rig.folder()).args(arguments.split(' '));
    let output = Process::spawn(&mut command)?.wait()?.success()?.stdout;
    let rate = output.lines().find_map(|line| line.split([';', ',']).nth(8)?.parse().ok());
    rate.ok_or_else(|| io::Error::other(format!("{CRYPTO_PERF} printed no rate")))
}

fn openssl(rig: &Rig, len: usize, way: usize) -> io::Result<f64> {
    let mut command = peers::on_cpus(&[rig.cpu]);
    command.arg(OPENSSL_CBC.build(rig)?);
    command.args([len.to_string(), rig.window.as_secs_f64().to_string()]);
    let output = Process::spawn(&mut command)?.wait()?.success()?.stdout;
    output.split_whitespace().nth(way).unwrap_or_default().parse().map_err(io::Error::other)
}

pub fn ciphers() -> Vec<Row> {
    let ours = |title, cipher: &str, len: usize, way: usize| {
        let load = format!("gateway --cipher {cipher} --len {len}");
        Row::in_memory(title, "Gbit/s").with("netslice, the whole path", &[], move |rig| {
            loaded(rig, &load, &[&[rig.cpu]], WAYS[way])
        })
    };
    let gcm = |title, len, way, bound| {
        ours(title, "aes128-gcm", len, way)
            .with("the bare cipher", &[], move |rig| bare_cipher(rig, len, way))
            .ratio_at_least(bound)
    };
    let large = |title, way| {
        gcm(title, 1400, way, 0.85)
            .with("DPDK's ipsec-mb, the cipher alone", &[Need::Program(CRYPTO_PERF)], move |rig| {
                dpdk(rig, 1400, way)
            })
            .ratio_at_least(1.5)
    };
    let cbc = |title, way, bound| {
        ours(title, "aes128-cbc-sha256", 1400, way)
            .with("OpenSSL's cipher and HMAC", &[Need::Source(&OPENSSL_CBC)], move |rig| {
                openssl(rig, 1400, way)
            })
            .ratio_at_least(bound)
    };
    vec![
        large("AES-128-GCM, sealing 1,400 B", 0),
        large("AES-128-GCM, opening 1,400 B", 1),
        gcm("AES-128-GCM, sealing 64 B", 64, 0, 0.7),
        gcm("AES-128-GCM, opening 64 B", 64, 1, 0.7),
        cbc("AES-128-CBC with HMAC, sealing 1,400 B", 0, 1.2),
        cbc("AES-128-CBC with HMAC, opening 1,400 B", 1, 0.85),
    ]
}

pub fn scaling() -> Vec<Row> {
    vec![
        Row::in_memory("both ends of one tunnel on two cores, 1,400 B", "Gbit/s")
            .with("one process, two slices", &[], |rig| {
                loaded(rig, "gateway", &[&[rig.hosts_cpu, rig.cpu]], "both")
            })
            .with("two processes, one slice each", &[], |rig| {
                loaded(rig, "gateway", &[&[rig.hosts_cpu], &[rig.cpu]], "both")
            })
            .ratio_at_least(0.95),
    ]
}

/// Each site, with its host and its gateway, has one CPU.
fn through(
    rig: &Rig,
    start: fn(&Rig, &Sites, [usize; 2]) -> io::Result<Vec<Process>>,
) -> io::Result<f64> {
    let sites = Sites::cabled(1)?;
    let cpus = [rig.hosts_cpu, rig.cpu];
    let _gateways = start(rig, &sites, cpus)?;
    sites.await_connectivity().and_then(|()| iperf_on(rig, &sites.line, Line::FAR[0], cpus))
}

fn ours(_: &Rig, sites: &Sites, cpus: [usize; 2]) -> io::Result<Vec<Process>> {
    start_gateways(sites, "", cpus.map(|cpu| format!("--cpus {cpu} {}", Rig::TIME_LIMIT)))
}

pub fn tcp() -> Vec<Row> {
    let with_iperf = |needs: &[Need]| [needs, &[IPERF]].concat();
    vec![
        Row::on_veth("iperf3 through two gateways", "Gbit/s")
            .with("netslice gateway", &[IPERF], |rig| through(rig, ours))
            .with("strongSwan, user-space ESP", &with_iperf(&vpn::STRONGSWAN), |rig| {
                through(rig, vpn::strongswan)
            })
            .ratio_at_least(3.0)
            .with("wireguard-go", &with_iperf(&vpn::WIREGUARD), |rig| through(rig, vpn::wireguard))
            .ratio_at_least(1.0),
    ]
}
