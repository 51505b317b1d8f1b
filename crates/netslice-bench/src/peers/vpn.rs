//! strongSwan's user-space ESP and wireguard-go, as the two gateways of a lab.

use super::pinned;
use crate::{Need, Rig};
use netslice_apps::gateway::PrivateKey;
use netslice_lab::{Process, Sites};
use std::io;

const CHARON: &str = "/usr/lib/ipsec/charon";
pub const STRONGSWAN: [Need; 2] = [Need::Program(CHARON), Need::Program("swanctl")];
pub const WIREGUARD: [Need; 3] =
    [Need::Program("wireguard-go"), Need::Program("wg"), Need::Program("ip")];

/// Runs a daemon with a `/run` of its own, and `set_up` beside it once `socket` is there.
fn daemon(
    sites: &Sites,
    side: usize,
    cpu: usize,
    [socket, set_up, daemon]: [&str; 3],
) -> io::Result<Process> {
    sites.gateways[side].sysctl("ipv4/ip_forward", "1")?;
    let script = format!(
        "mount -t tmpfs none /run || exit
         (for _ in $(seq 200); do [ -S {socket} ] || sleep 0.05; done; {set_up} && echo ready) &
         exec {daemon}"
    );
    Process::spawn(
        pinned(&sites.gateways[side], cpu, "unshare").args(["--mount", "sh", "-c", &script]),
    )?
    .ready()
}

pub fn strongswan(rig: &Rig, sites: &Sites, cpus: [usize; 2]) -> io::Result<Vec<Process>> {
    let start = |side: usize| {
        let file = |name| format!("{}/{name}{side}.conf", rig.folder().display());
        let plugins =
            "random nonce openssl hmac kdf kernel-libipsec kernel-netlink socket-default vici";
        std::fs::write(
            file("strongswan"),
            format!("charon {{\nload = {plugins}\n}}\nswanctl {{\nload = random\n}}"),
        )?;
        let [local, remote] = [side, 1 - side].map(|it| (sites.ends[it][0], Sites::NETS[it][0]));
        let action = ["start", "none"][side];
        let settings = format!(
            "connections {{\nit {{\nlocal_addrs = {}\nremote_addrs = {}\nproposals = aes128-sha256-modp2048
             local {{\nauth = psk\n}}\nremote {{\nauth = psk\n}}
             children {{\nit {{\nlocal_ts = {}\nremote_ts = {}\nesp_proposals = aes128gcm16
             start_action = {action}\n}}\n}}\n}}\n}}\nsecrets {{\nike {{\nsecret = only-for-a-benchmark\n}}\n}}",
            local.0, remote.0, local.1, remote.1
        );
        std::fs::write(file("swanctl"), settings)?;
        let with = format!("env STRONGSWAN_CONF={}", file("strongswan"));
        let load = format!("{with} swanctl --load-all --file {}", file("swanctl"));
        daemon(sites, side, cpus[side], ["/run/charon.vici", &load, &format!("{with} {CHARON}")])
    };
    [1, 0].into_iter().map(start).collect()
}

pub fn wireguard(rig: &Rig, sites: &Sites, cpus: [usize; 2]) -> io::Result<Vec<Process>> {
    let [first, second] = [(); 2].map(|()| PrivateKey::generate().map_err(io::Error::other));
    let keys = [first?, second?];
    let start = |side: usize| {
        let file = rig.folder().join("wireguard.key");
        let net = Sites::NETS[1 - side][0];
        std::fs::write(&file, keys[side].to_text().expose())?;
        let set_up = format!(
            "wg set wg0 listen-port 51820 private-key {} peer {} endpoint {}:51820 allowed-ips {net} \
             && ip link set wg0 up && ip route add {net} dev wg0",
            file.display(),
            keys[1 - side].public(),
            sites.ends[1 - side][0]
        );
        daemon(sites, side, cpus[side], ["/run/wireguard/wg0.sock", &set_up, "wireguard-go -f wg0"])
    };
    (0..2).map(start).collect()
}
