//! strongSwan's user-space ESP and wireguard-go, as the gateways of two sites.

use super::{IP, Program, Version};
use crate::programs::{key_pair, pinned};
use crate::{Need, Rig};
use netslice_lab::{Namespace, Process, Sites};
use std::{fs, io};

const CHARON: &str = "/usr/lib/ipsec/charon";

pub const STRONGSWAN: [Need; 2] = [
    Need::Program(&Program {
        name: CHARON,
        version_arguments: "--version",
        versions: &[Version { of: "strongSwan", after: "strongSwan " }],
    }),
    Need::Program(&Program::for_setup("swanctl")),
];

pub const WIREGUARD: [Need; 3] =
    [Need::GoProgram("wireguard-go"), Need::Program(&Program::for_setup("wg")), IP];

/// A daemon that is configured through a control socket.
struct Daemon<'a> {
    command: &'a str,
    socket: &'a str,
    /// The shell command that configures the daemon, once its socket is there.
    configure: &'a str,
}

impl Daemon<'_> {
    /// The daemon gets a `/run` of its own, so that it meets neither its peer's nor the machine's.
    fn start(&self, gateway: &Namespace, cpu: usize) -> io::Result<Process> {
        let Daemon { command, socket, configure } = self;
        gateway.sysctl("ipv4/ip_forward", "1")?;
        let script = format!(
            "mount -t tmpfs none /run || exit
             (for _ in $(seq 200); do [ -S {socket} ] || sleep 0.05; done; {configure} && echo ready) &
             exec {command}"
        );
        let mut shell = pinned(Some(gateway), &[cpu], "unshare");
        Process::spawn(shell.args(["--mount", "sh", "-c", &script]))?.ready()
    }
}

const STRONGSWAN_CONF: &str = "
charon {
    load = random nonce openssl hmac kdf kernel-libipsec kernel-netlink socket-default vici
}
swanctl {
    load = random
}
";

/// Side 0 initiates.
fn swanctl_conf(sites: &Sites, side: usize) -> String {
    let local_address = sites.ends[side][0];
    let remote_address = sites.ends[1 - side][0];
    let local_net = Sites::NETS[side][0];
    let remote_net = Sites::NETS[1 - side][0];
    let start_action = if side == 0 { "start" } else { "none" };
    format!(
        "connections {{
            it {{
                local_addrs = {local_address}
                remote_addrs = {remote_address}
                proposals = aes128-sha256-modp2048
                local {{
                    auth = psk
                }}
                remote {{
                    auth = psk
                }}
                children {{
                    it {{
                        local_ts = {local_net}
                        remote_ts = {remote_net}
                        esp_proposals = aes128gcm16
                        start_action = {start_action}
                    }}
                }}
            }}
        }}
        secrets {{
            ike {{
                secret = only-for-a-benchmark
            }}
        }}"
    )
}

pub fn strongswan(rig: &Rig, sites: &Sites, cpus: [usize; 2]) -> io::Result<Vec<Process>> {
    let daemon_file = rig.folder().join("strongswan.conf");
    fs::write(&daemon_file, STRONGSWAN_CONF)?;
    let environment = format!("env STRONGSWAN_CONF={}", daemon_file.display());
    let mut daemons = Vec::new();
    // The responder starts first.
    for side in [1, 0] {
        let tunnel_file = rig.folder().join(format!("swanctl{side}.conf"));
        fs::write(&tunnel_file, swanctl_conf(sites, side))?;
        let daemon = Daemon {
            command: &format!("{environment} {CHARON}"),
            socket: "/run/charon.vici",
            configure: &format!(
                "{environment} swanctl --load-all --file {}",
                tunnel_file.display()
            ),
        };
        daemons.push(daemon.start(&sites.gateways[side], cpus[side])?);
    }
    Ok(daemons)
}

pub fn wireguard(rig: &Rig, sites: &Sites, cpus: [usize; 2]) -> io::Result<Vec<Process>> {
    // Our keys are X25519 in base64, like WireGuard's.
    let keys = key_pair().map_err(io::Error::other)?;
    let key_file = rig.folder().join("wireguard.key");
    let mut daemons = Vec::new();
    for side in 0..2 {
        fs::write(&key_file, keys[side].to_text().expose())?;
        let peer_key = keys[1 - side].public();
        let peer_address = sites.ends[1 - side][0];
        let peer_net = Sites::NETS[1 - side][0];
        let daemon = Daemon {
            command: "wireguard-go -f wg0",
            socket: "/run/wireguard/wg0.sock",
            configure: &format!(
                "wg set wg0 listen-port 51820 private-key {} peer {peer_key} \
                 endpoint {peer_address}:51820 allowed-ips {peer_net} \
                 && ip link set wg0 up && ip route add {peer_net} dev wg0",
                key_file.display(),
            ),
        };
        daemons.push(daemon.start(&sites.gateways[side], cpus[side])?);
    }
    Ok(daemons)
}
