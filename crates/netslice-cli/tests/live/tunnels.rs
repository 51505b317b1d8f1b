//! Two sites with their files and keys, for the tests of the gateway.

use crate::site::Site;
use crate::support::*;
use netslice::wire::Packet;
use netslice_lab::{Line, Namespace, Process, Sites, transfer, wait_until};
use std::io;
use std::net::{IpAddr, UdpSocket};
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

pub const PORTS: &str = "lan = 'lan'\nwan = 'wan'";
pub const XDP_PORTS: &str = "lan = 'xdp:lan'\nwan = 'xdp:wan'";

pub struct Lab {
    pub folder: Site,
    pub sites: Sites,
    public: [String; 2],
}

/// The key and the authentication key of what `side` sends.
pub fn manual_keys(side: usize) -> [String; 2] {
    [16, 32].map(|len| (0..len).map(|at| format!("{:02x}", 7 * at + side + len)).collect())
}

pub fn manual(side: usize) -> String {
    let [out, inward] = [side, 1 - side].map(|sender| {
        let [key, auth_key] = manual_keys(sender);
        format!("{{ spi = 0x100{sender}, key = '{key}', auth_key = '{auth_key}' }}")
    });
    format!("[tunnel.manual]\nstate_file = '{side}.state'\nout = {out}\nin = {inward}\n")
}

pub fn write_private(path: &str, text: &str) -> io::Result<()> {
    std::fs::write(path, text)?;
    std::fs::set_permissions(path, PermissionsExt::from_mode(0o600))
}

/// Whether a datagram gets there and back within a moment.
pub fn answers(ends: [(&Namespace, IpAddr); 2]) -> bool {
    let ask = |pair: [UdpSocket; 2]| {
        pair.iter().try_for_each(|end| end.set_read_timeout(Some(Duration::from_millis(100))))?;
        transfer::round_trip(&pair, 0)
    };
    transfer::udp_pair(ends).and_then(ask).is_ok()
}

/// The SPI and the sequence number of ESP, bare or in UDP.
pub fn esp_header(frame: &[u8]) -> Option<(u32, u32)> {
    let packet = Packet::parse(frame).ok().filter(|it| [17, 50].contains(&it.protocol()))?;
    let header = u64::from_be_bytes(*packet.payload().first_chunk()?);
    Some(((header >> 32) as u32, header as u32)).filter(|(spi, _)| *spi != 0)
}

impl Lab {
    pub fn new(sites: Sites) -> io::Result<Self> {
        let folder = Site::new();
        let generate = |side| folder.run(&format!("gateway keygen ${side}.key"))?.success();
        let public = [generate(0)?, generate(1)?].map(|ended| ended.stdout.trim().to_owned());
        Ok(Lab { folder, sites, public })
    }

    pub fn negotiated(&self, side: usize) -> String {
        format!("private_key_file = '{side}.key'\npeer_public_key = '{}'\n", self.public[1 - side])
    }

    pub fn write(&self, side: usize, text: &str) -> io::Result<()> {
        write_private(&self.folder.path(&format!("{side}.toml")), text)
    }

    /// Writes both files. `more` goes into the tunnel, and `manual` in it stands for such keys.
    pub fn configure(&self, ports: &str, family: usize, more: &str) -> io::Result<()> {
        (0..2).try_for_each(|side| {
            let keys = match more {
                _ if more.contains("manual") => manual(side),
                _ if more.contains("encryption") => String::new(),
                _ => self.negotiated(side),
            };
            let tunnel = self.sites.tunnel(side, family);
            let more = more.replace("manual", "");
            self.write(side, &format!("{ports}\n[[tunnel]]\n{tunnel}{more}\n{keys}"))
        })
    }

    pub fn start(&self, side: usize, slices: usize) -> io::Result<Process> {
        let arguments = format!("gateway ${side}.toml --slices {slices} --name side{side}");
        self.folder.start_in(&self.sites.gateways[side], &arguments)
    }

    pub fn refusal(&self, side: usize) -> io::Result<String> {
        let command = self.sites.gateways[side].command(NETSLICE);
        let arguments = format!("gateway ${side}.toml --duration 1s");
        Ok(refusal(self.folder.spawn(command, &arguments)?.wait()?))
    }

    pub fn await_tunnel(&self) -> io::Result<()> {
        let Line { a, b, .. } = &self.sites.line;
        wait_until("the tunnel", || answers([(a, Line::B[0]), (b, Line::FAR[0])])).map_err(
            |error| {
                let state =
                    |side| self.folder.run(&format!("ctl -i side{side} stats")).map(|it| it.stdout);
                io::Error::other(format!(
                    "{error}: {:?} {:?}",
                    [0, 1].map(|it| self.tunnels(it)),
                    [0, 1].map(state)
                ))
            },
        )
    }

    pub fn join(&self, slices: [usize; 2]) -> io::Result<[Process; 2]> {
        let gateways = [self.start(0, slices[0])?, self.start(1, slices[1])?];
        self.await_tunnel().map(|()| gateways)
    }

    pub fn tunnels(&self, side: usize) -> String {
        let answer = self.folder.run(&format!("ctl -i side{side} tunnels"));
        answer.map(|ended| ended.stdout).unwrap_or_default()
    }

    /// What `ctl` shows lags a little.
    pub fn await_state(&self, side: usize, state: &str) -> io::Result<()> {
        wait_until(state, || self.tunnels(side).contains(state))
            .map_err(|error| io::Error::other(format!("{error}: {}", self.tunnels(side))))
    }

    pub fn handshakes(&self, side: usize) -> u32 {
        let state = self.tunnels(side);
        state.split(' ').skip_while(|word| *word != "handshakes").nth(1).unwrap().parse().unwrap()
    }

    pub fn transfer(&self, len: usize) -> io::Result<()> {
        Line::FAR.into_iter().try_for_each(|far| {
            let (client, server) = transfer::connect(&self.sites.line.a, &self.sites.line.b, far)?;
            transfer::tcp(&client, &server, len).and(transfer::tcp(&server, &client, len)).map(drop)
        })
    }

    /// For [`Sites::bridged`].
    pub fn emulate(&self, flags: &str) -> io::Result<Process> {
        self.folder
            .start_in(&self.sites.line.middle, &format!("wan left right --name link {flags}"))
    }

    /// Sees all that crosses the WAN's router.
    pub fn wiretap(&self) -> io::Result<Probe> {
        let both_ways = netslice::port::Intake::copies().direction(None);
        Probe::open(&self.sites.line.middle, "packet:right,ring=16384", both_ways)
    }
}
