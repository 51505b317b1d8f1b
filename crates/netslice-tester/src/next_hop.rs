//! `--via`: finding the destination MAC by ARP or neighbour discovery.

use netslice::port::Intake;
use netslice::wire::{Mac, neighbour};
use netslice::{Batch, Error, Needs, Options, PortSpec, Ports, Result};
use std::net::IpAddr;
use std::time::{Duration, Instant};

const TRIES: u32 = 10;
const RETRY: Duration = Duration::from_millis(300);

/// The flag `--via`. The command that flattens it must have an argument with the id `destination_mac`.
#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct Via {
    /// Address frames to this router or host, found by ARP or neighbour discovery
    #[arg(long, value_name = "IP", conflicts_with = "destination_mac")]
    via: Option<IpAddr>,
}

impl Via {
    /// The MAC address of the next hop, if one was named.
    pub fn resolve(&self, port: &PortSpec, vlan: Option<u16>) -> Result<Option<Mac>> {
        self.via.map(|router| ask("--via", port, router, vlan)).transpose()
    }
}

/// Sends the requests itself and does not ask the kernel, because the device need not have an address.
pub(crate) fn ask(flag: &str, port: &PortSpec, router: IpAddr, vlan: Option<u16>) -> Result<Mac> {
    let refuse = |cause: &str| Error::new(format!("{flag} {router}"), cause);
    let by_mac = flag.replace("via", "dst-mac");
    let device = port
        .device()
        .ok_or_else(|| refuse("the port is no device").fix(format!("use {by_mac}")))?;
    let mut options = Options::default();
    options.slices = Some(1);
    let spec = format!("packet:{device},promisc=off").parse()?;
    let mut ports = Ports::open(&[spec], &options, &Needs::new().intake(Intake::copies()))?;
    let info = ports.info().next().cloned().unwrap_or_default();
    let own =
        info.addresses.into_iter().find(|own| own.is_ipv4() == router.is_ipv4() && vlan.is_none());

    let mut slice = ports.slice(0)?;
    let mut batch = Batch::default();
    // A neighbour may ignore a source that it has no route to, so every other try has none.
    for source in [own, None].into_iter().cycle().take(TRIES as usize) {
        let request = neighbour::request(info.mac.unwrap_or_default(), source, router, vlan);
        if let Some(frame) = slice.context().create(&request) {
            batch.push(frame);
        }
        slice.send(0, &mut batch);
        let asked = Instant::now();
        while let Some(left) = RETRY.checked_sub(asked.elapsed()) {
            slice.wait(Some(left))?;
            slice.receive(0, &mut batch)?;
            let mut answers = batch.drain().filter_map(|frame| neighbour::answer(&frame));
            if let Some((_, mac)) = answers.find(|(address, _)| *address == router) {
                return Ok(mac);
            }
        }
    }
    let seconds = (TRIES * RETRY).as_secs();
    Err(refuse(&format!("no answer on {device} in {seconds} s"))
        .fix(format!("check the link and the address, or use {by_mac}")))
}
