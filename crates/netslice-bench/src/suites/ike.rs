//! Tunnels of IKE: one SA on two cores, TCP beside our own handshake, and a flood of forged initiations.

use super::load_scaling;
use super::tunnels::{PLAIN, StartGateways, netslice};
use crate::peers::iperf::{self, IPERF};
use crate::{Rig, Row};
use netslice_lab::{Line, Sites};
use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

const WITH_IKE: StartGateways = |_, sites, cpus| netslice(sites, "wan", "[tunnel.ike]", cpus);

const IKE_PORT: u16 = 500;
/// The host has a socket there that is never read.
const DECOY_PORT: u16 = 501;
const FLOOD_INTERVAL: Duration = Duration::from_micros(100);
const LONGEST_FLOOD: Duration = Duration::from_secs(120);

/// A request for aes128gcm16-prfsha256-x25519, whose first eight bytes are its SPI.
fn initiation() -> Vec<u8> {
    let header = [&[0; 16][..], &[33, 0x20, 34, 8, 0, 0, 0, 0, 0, 0, 0, 144]].concat();
    let sa = [34, 0, 0, 40, 0, 0, 0, 36, 1, 1, 0, 3];
    let cipher = [3, 0, 0, 12, 1, 0, 0, 20, 0x80, 14, 0, 128];
    let prf_and_group = [3, 0, 0, 8, 2, 0, 0, 5, 0, 0, 0, 8, 4, 0, 0, 31];
    let key_exchange = [&[40, 0, 0, 40, 0, 31, 0, 0][..], &[9; 32]].concat();
    let nonce = [&[0, 0, 0, 36][..], &[7; 32]].concat();
    [&header[..], &sa, &cipher, &prf_and_group, &key_exchange, &nonce].concat()
}

/// Sends 10,000 initiations a second, each with another SPI, until `is_over`.
fn flood(socket: &UdpSocket, to: SocketAddr, is_over: &AtomicBool) -> io::Result<()> {
    let mut message = initiation();
    let started = Instant::now();
    let mut sent = 0;
    while !is_over.load(Relaxed) && started.elapsed() < LONGEST_FLOOD {
        while FLOOD_INTERVAL * sent < started.elapsed() {
            sent += 1;
            message[4..8].copy_from_slice(&sent.to_be_bytes());
            socket.send_to(&message, to)?;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}

/// Gbit/s of one TCP flow. With `flooded_port`, the gateways also have to connect during the flood.
///
/// The flood has the real peer's address, since the gateway would not even answer any other.
fn goodput(rig: &Rig, start: StartGateways, flooded_port: Option<u16>) -> io::Result<f64> {
    let sites = Sites::cabled(1)?;
    let [near, far] = [0, 1].map(|side| sites.ends[side][0]);
    let socket = sites.gateways[0].run(|| UdpSocket::bind((near, 0)))?;
    let _decoy = sites.gateways[1].run(|| UdpSocket::bind((far, DECOY_PORT)))?;
    let is_over = AtomicBool::new(false);
    let measure = || {
        let cpus = [rig.hosts_cpu, rig.cpu];
        let _gateways = start(rig, &sites, cpus)?;
        iperf::gbits(rig, &sites.line, Line::FAR[0], cpus)
    };
    let Some(port) = flooded_port else { return measure() };
    let rate = std::thread::scope(|scope| {
        let flooding = scope.spawn(|| flood(&socket, (far, port).into(), &is_over));
        let rate = measure();
        is_over.store(true, Relaxed);
        flooding.join().map_err(|_| io::Error::other("the flood has failed"))?.and(rate)
    })?;
    // An answer shows that the gateway has taken the flood for initiations.
    socket.set_nonblocking(true)?;
    if port == IKE_PORT {
        socket.recv(&mut [0])?;
    }
    Ok(rate)
}

pub fn rows() -> Vec<Row> {
    let turn = |start, port| move |rig: &Rig| goodput(rig, start, port);
    vec![
        load_scaling(
            "both ends of one SA on two cores, 1,400 B",
            "Gbit/s",
            &[],
            "ike-gateway",
            "both",
        )
        .ratio_at_least(0.85),
        Row::on_veth("iperf3 through two gateways", "Gbit/s")
            .with("IKE", &[IPERF], turn(WITH_IKE, None))
            .with("our own handshake", &[IPERF], turn(PLAIN, None))
            .ratio_at_least(0.9),
        Row::on_veth("the same with 10,000 forged initiations a second", "Gbit/s")
            .with("the flood goes to the gateway", &[IPERF], turn(WITH_IKE, Some(IKE_PORT)))
            .with(
                "its sender runs, but it goes to a port of the host",
                &[IPERF],
                turn(WITH_IKE, Some(DECOY_PORT)),
            )
            .ratio_at_least(0.9)
            .with("no flood", &[IPERF], turn(WITH_IKE, None)),
    ]
}
