//! The gateway beside bare ciphers, and beside other tunnels.

use super::{load_on_one_core, load_scaling};
use crate::peers::dpdk::{self, TEST_CRYPTO_PERF};
use crate::peers::iperf::{self, IPERF};
use crate::peers::{OPENSSL_CBC, vpn};
use crate::programs::{on_pinned_thread, pinned, start_gateways};
use crate::{Need, Rig, Row};
use netslice_lab::{Line, Process, Sites};
use ring::aead::{AES_128_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use ring::error::Unspecified;
use std::io;
use std::process::Command;
use std::time::{Duration, Instant};

#[derive(Clone, Copy)]
enum Operation {
    Seal,
    Open,
}

impl Operation {
    /// The word for the operation in a row's title and in the results of the `gateway` load.
    fn name(self) -> &'static str {
        self.pick("sealing", "opening")
    }

    fn pick<T>(self, for_sealing: T, for_opening: T) -> T {
        match self {
            Operation::Seal => for_sealing,
            Operation::Open => for_opening,
        }
    }
}

/// Gbit/s of ring's AES-128-GCM on a batch of packets in place, without ESP's padding and trailer.
fn ring_rate(window: Duration, len: usize, operation: Operation) -> Result<f64, Unspecified> {
    let key = LessSafeKey::new(UnboundKey::new(&AES_128_GCM, &[7; 16])?);
    let mut packets = vec![(vec![0; len], [0; 16]); 64];
    let nonce = || Nonce::assume_unique_for_key([1; 12]);
    let aad = Aad::from([2; 12]);
    let mut sealing = Duration::ZERO;
    let mut opening = Duration::ZERO;
    let mut count = 0;
    while sealing + opening < window {
        let started = Instant::now();
        for (bytes, tag) in &mut packets {
            tag.copy_from_slice(key.seal_in_place_separate_tag(nonce(), aad, bytes)?.as_ref());
        }
        let sealed = Instant::now();
        for (bytes, tag) in &mut packets {
            key.open_in_place_separate_tag(nonce(), aad, (*tag).into(), bytes, 0..)?;
        }
        opening += sealed.elapsed();
        sealing += sealed - started;
        count += packets.len();
    }
    Ok(8.0 * (len * count) as f64 / operation.pick(sealing, opening).as_secs_f64() / 1e9)
}

fn bare_cipher(rig: &Rig, len: usize, operation: Operation) -> io::Result<f64> {
    on_pinned_thread(rig.cpu, || {
        ring_rate(rig.window, len, operation).map_err(|_| io::Error::other("the cipher failed"))
    })
}

fn ipsec_mb(rig: &Rig, len: usize, operation: Operation) -> io::Result<f64> {
    const GBITS_COLUMN: usize = 8;
    let arguments = format!(
        "-m 1024 --lcores 0@{},1@{} --vdev crypto_aesni_mb -- \
         --ptest throughput --silent --csv-friendly --devtype crypto_aesni_mb --optype aead \
         --aead-algo aes-gcm --aead-op {} --aead-key-sz 16 --aead-iv-sz 12 --aead-aad-sz 8 \
         --digest-sz 16 --buffer-sz {len} --total-ops 1000000 --burst-sz 32 --pool-sz 1024",
        rig.hosts_cpu,
        rig.cpu,
        operation.pick("encrypt", "decrypt")
    );
    let mut command = Command::new("dpdk-test-crypto-perf");
    dpdk::prepare(rig, &mut command);
    let output = Process::spawn(command.args(arguments.split(' ')))?.wait()?.success()?.stdout;
    let rate =
        output.lines().find_map(|line| line.split([';', ',']).nth(GBITS_COLUMN)?.parse().ok());
    rate.ok_or_else(|| io::Error::other("dpdk-test-crypto-perf printed no rate"))
}

fn openssl(rig: &Rig, len: usize, operation: Operation) -> io::Result<f64> {
    let mut command = pinned(None, &[rig.cpu], OPENSSL_CBC.build(rig)?);
    command.args([len.to_string(), rig.window.as_secs_f64().to_string()]);
    let output = Process::spawn(&mut command)?.wait()?.success()?.stdout;
    let (sealing, opening) = output.trim().split_once(' ').unwrap_or_default();
    operation.pick(sealing, opening).parse().map_err(io::Error::other)
}

/// A row whose first contender is the gateway's whole path.
fn esp_row(title: &str, cipher: &str, len: usize, operation: Operation) -> Row {
    let load = format!("gateway --cipher {cipher} --len {len}");
    let measure = load_on_one_core(load, operation.name());
    Row::in_memory(title, "Gbit/s").with("netslice, the whole path", &[], measure)
}

fn gcm_row(title: &str, len: usize, operation: Operation, target: f64) -> Row {
    esp_row(title, "aes128-gcm", len, operation)
        .with("the bare cipher", &[Need::Ring], move |rig| bare_cipher(rig, len, operation))
        .ratio_at_least(target)
}

fn large_gcm_row(title: &str, operation: Operation) -> Row {
    gcm_row(title, 1400, operation, 0.85)
        .with("DPDK's ipsec-mb, the cipher alone", &[TEST_CRYPTO_PERF], move |rig| {
            ipsec_mb(rig, 1400, operation)
        })
        .ratio_at_least(1.5)
}

fn cbc_row(title: &str, operation: Operation, target: f64) -> Row {
    esp_row(title, "aes128-cbc-sha256", 1400, operation)
        .with("OpenSSL's cipher and HMAC", &[Need::Source(&OPENSSL_CBC)], move |rig| {
            openssl(rig, 1400, operation)
        })
        .ratio_at_least(target)
}

pub fn ciphers() -> Vec<Row> {
    use Operation::{Open, Seal};
    vec![
        large_gcm_row("AES-128-GCM, sealing 1,400 B", Seal),
        large_gcm_row("AES-128-GCM, opening 1,400 B", Open),
        gcm_row("AES-128-GCM, sealing 64 B", 64, Seal, 0.7),
        gcm_row("AES-128-GCM, opening 64 B", 64, Open, 0.7),
        cbc_row("AES-128-CBC with HMAC, sealing 1,400 B", Seal, 1.2),
        cbc_row("AES-128-CBC with HMAC, opening 1,400 B", Open, 0.85),
    ]
}

pub fn scaling() -> Vec<Row> {
    let title = "both ends of one tunnel on two cores, 1,400 B";
    vec![load_scaling(title, "Gbit/s", &[], "gateway", "both")]
}

/// Starts a gateway at each site, on that site's CPU.
type StartGateways = fn(&Rig, &Sites, [usize; 2]) -> io::Result<Vec<Process>>;

/// Gbit/s of one TCP flow through a tunnel. Each site, with its host and its gateway, has one CPU.
fn goodput(rig: &Rig, start: StartGateways) -> io::Result<f64> {
    let sites = Sites::cabled(1)?;
    let cpus = [rig.hosts_cpu, rig.cpu];
    let _gateways = start(rig, &sites, cpus)?;
    sites.await_connectivity()?;
    iperf::gbits(rig, &sites.line, Line::FAR[0], cpus)
}

fn netslice(_: &Rig, sites: &Sites, cpus: [usize; 2]) -> io::Result<Vec<Process>> {
    start_gateways(sites, "", cpus.map(|cpu| format!("--cpus {cpu} {}", Rig::TIME_LIMIT)))
}

pub fn tcp() -> Vec<Row> {
    let with_iperf = |needs: &[Need]| [needs, &[IPERF]].concat();
    vec![
        Row::on_veth("iperf3 through two gateways", "Gbit/s")
            .with("netslice gateway", &[IPERF], |rig| goodput(rig, netslice))
            .with("strongSwan, user-space ESP", &with_iperf(&vpn::STRONGSWAN), |rig| {
                goodput(rig, vpn::strongswan)
            })
            .ratio_at_least(3.0)
            .with("wireguard-go", &with_iperf(&vpn::WIREGUARD), |rig| goodput(rig, vpn::wireguard))
            .ratio_at_least(1.0),
    ]
}
