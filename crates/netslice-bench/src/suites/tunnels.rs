//! The gateway beside bare ciphers, and beside other tunnels.

use super::{load_on_one_core, load_scaling, sum_over_both_cpus};
use crate::peers::dpdk::{self, TEST_CRYPTO_PERF};
use crate::peers::iperf::{self, IPERF, Iperf};
use crate::peers::{ETHTOOL, OPENSSL_CBC, vpn};
use crate::programs::{cpu_list, on_pinned_thread, pinned, start_gateways};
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
        .with("ring, the cipher alone", &[Need::Ring], move |rig| bare_cipher(rig, len, operation))
        .ratio_at_least(target)
}

fn large_gcm_row(title: &str, operation: Operation) -> Row {
    gcm_row(title, 1400, operation, 0.85)
        .with("DPDK's ipsec-mb, the cipher alone", &[TEST_CRYPTO_PERF], move |rig| {
            ipsec_mb(rig, 1400, operation)
        })
        .ratio_at_least(0.85)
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
    vec![
        load_scaling(title, "Gbit/s", &[], "gateway", "both").ratio_at_least(0.95),
        load_scaling("the same with deduplication", "Gbit/s", &[], "dedup-stream", "both")
            .ratio_at_least(0.85),
        Row::on_veth("split TCP through two gateways, 16 flows", "Gbit/s")
            .with("one pair, two slices each", &[IPERF], |rig| {
                split_goodput(rig, &[rig.hosts_cpu, rig.cpu])
            })
            .with("two pairs, one slice each", &[IPERF], |rig| {
                sum_over_both_cpus(rig, |cpu| split_goodput(rig, &[cpu]))
            })
            .ratio_at_least(0.85),
    ]
}

/// Starts a gateway at each site, on that site's CPU.
pub type StartGateways = fn(&Rig, &Sites, [usize; 2]) -> io::Result<Vec<Process>>;

/// How packets cross the cable between two gateways.
#[derive(Clone, Copy, PartialEq)]
enum Cable {
    /// A veth pair passes super-frames whole.
    SuperFrames,
    /// The sender's kernel cuts them into packets, and the receiver's joins those again.
    WireSize,
}

/// Gbit/s of one TCP flow through a tunnel. Each site, with its host and its gateway, has one CPU.
fn goodput(rig: &Rig, cable: Cable, start: StartGateways) -> io::Result<f64> {
    let sites = Sites::cabled(1)?;
    if cable == Cable::WireSize {
        for gateway in &sites.gateways {
            gateway.output("ethtool -K wan tso off tx-udp-segmentation off gro on")?;
        }
    }
    let cpus = [rig.hosts_cpu, rig.cpu];
    let _gateways = start(rig, &sites, cpus)?;
    sites.await_connectivity()?;
    iperf::gbits(rig, &sites.line, Line::FAR[0], cpus)
}

pub fn netslice(
    sites: &Sites,
    wan: &str,
    features: &str,
    cpus: [usize; 2],
) -> io::Result<Vec<Process>> {
    let flags = cpus.map(|cpu| format!("--cpus {cpu} {}", Rig::TIME_LIMIT));
    start_gateways(sites, wan, features, flags)
}

pub const PLAIN: StartGateways = |_, sites, cpus| netslice(sites, "wan", "", cpus);
const ON_SOCKET: StartGateways = |_, sites, cpus| netslice(sites, "udp:wan", "", cpus);
const ON_XDP: StartGateways = |_, sites, cpus| netslice(sites, "xdp:wan", "", cpus);
const WITH_FEC: StartGateways = |_, sites, cpus| netslice(sites, "wan", "fec = '8,3'", cpus);

fn with_iperf(needs: &[Need]) -> Vec<Need> {
    [needs, &[IPERF, ETHTOOL]].concat()
}

fn tcp_row(title: &str, cable: Cable, target: f64) -> Row {
    let turn = |start| move |rig: &Rig| goodput(rig, cable, start);
    Row::on_veth(title, "Gbit/s")
        .with("netslice gateway", &with_iperf(&[]), turn(PLAIN))
        .with("netslice gateway on udp:", &with_iperf(&[]), turn(ON_SOCKET))
        .with("netslice gateway on xdp:", &with_iperf(&[]), turn(ON_XDP))
        .with("wireguard-go", &with_iperf(&vpn::WIREGUARD), turn(vpn::wireguard))
        .ratio_at_least(target)
}

pub fn tcp() -> Vec<Row> {
    let turn = |start| move |rig: &Rig| goodput(rig, Cable::SuperFrames, start);
    vec![
        tcp_row("iperf3 through two gateways", Cable::SuperFrames, 2.0)
            .with(
                "strongSwan, user-space ESP",
                &with_iperf(&vpn::STRONGSWAN),
                turn(vpn::strongswan),
            )
            .ratio_at_least(3.0),
        tcp_row("the same with packets of wire size on the WAN", Cable::WireSize, 1.5),
        Row::on_veth("iperf3 with loss repair on a clean link", "Gbit/s")
            .with("fec = \"8,3\"", &[IPERF], turn(WITH_FEC))
            .with("a plain tunnel", &[IPERF], turn(PLAIN))
            .ratio_at_least(0.5),
    ]
}

/// Gbit/s of split TCP between two sites whose gateways have a slice on each of `cpus`. The hosts
/// have those CPUs too, and an iperf3 with eight flows for each.
fn split_goodput(rig: &Rig, cpus: &[usize]) -> io::Result<f64> {
    let sites = Sites::cabled(cpus.len() as u32)?;
    let flags = format!("--cpus {} {}", cpu_list(cpus), Rig::TIME_LIMIT);
    let _gateways = start_gateways(&sites, "wan", "split_tcp = true", [flags.clone(), flags])?;
    let seconds = rig.window.as_secs_f64().ceil();
    let mut transfers = Vec::new();
    for port in (5201..).take(cpus.len()) {
        let [client, server] = [&sites.line.a, &sites.line.b].map(|host| {
            let mut command = pinned(Some(host), cpus, "iperf3");
            command.args(["--port", &port.to_string()]);
            command
        });
        let flags = format!("--parallel 8 --omit 1 --time {seconds}");
        transfers.push(Iperf::start(client, server, Line::FAR[0], &flags)?);
    }
    transfers.into_iter().map(|transfer| Ok(transfer.mbits()? / 1e3)).sum()
}
