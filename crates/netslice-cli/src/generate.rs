//! `netslice gen`

use crate::next_hop::NextHop;
use netslice::cli::{Flags, Nothing};
use netslice::slice::Plan;
use netslice::units::{self, Rate};
use netslice::wire::Mac;
use netslice::{PortSpec, Result, Stage};
use netslice_apps::generator::{Addresses, Generator, Size, Tag, Traffic, UdpPorts};
use std::process::ExitCode;

#[derive(clap::Args)]
pub struct Args {
    /// Where to send
    port: PortSpec,

    /// Bytes in a frame, with the 4-byte FCS, or imix [default: 64, for IPv6 80]
    #[arg(long, value_name = "BYTES")]
    size: Option<Size>,

    /// Such as 1Mpps or 500Mbit [default: as fast as the port takes them]
    #[arg(long)]
    rate: Option<Rate>,

    /// How many flows; without ranges they differ in their source port
    #[arg(long, value_name = "N", value_parser = units::count)]
    flows: Option<u64>,

    /// Send IPv6, even without an IPv6 address in --src or --dst
    #[arg(long, short = '6')]
    ipv6: bool,

    /// Source address, range or prefix [default: 198.18.0.1 or 2001:db8::1]
    #[arg(long, alias = "src-ip", value_name = "ADDRESSES")]
    src: Option<Addresses>,

    /// Destination address, range or prefix [default: 198.19.0.1 or 2001:db8:1::1]
    #[arg(long, alias = "dst-ip", value_name = "ADDRESSES")]
    dst: Option<Addresses>,

    /// Source port or range [default: 1024]
    #[arg(long, value_name = "PORTS")]
    src_port: Option<UdpPorts>,

    /// Destination port or range [default: 9]
    #[arg(long, value_name = "PORTS")]
    dst_port: Option<UdpPorts>,

    /// A VLAN tag; give it twice for stacked tags, the outer first
    #[arg(long, value_name = "ID[:PRIORITY]")]
    vlan: Vec<Tag>,

    /// The source MAC [default: the device's]
    #[arg(long, value_name = "MAC")]
    src_mac: Option<Mac>,

    #[command(flatten)]
    next_hop: NextHop,

    #[command(flatten)]
    trial: crate::trial::Args,

    #[command(flatten)]
    flags: Flags,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let ports = [args.port];
    let mut flags = args.flags;
    let mut traffic = Traffic::default();
    traffic.size = args.size;
    traffic.rate = args.rate;
    traffic.ipv6 = args.ipv6;
    traffic.source = args.src;
    traffic.destination = args.dst;
    traffic.source_ports = args.src_port;
    traffic.destination_ports = args.dst_port;
    traffic.source_mac = args.src_mac;
    traffic.tags = args.vlan;
    traffic.flows = args.flows;
    // Here --count is of packets sent, which the generator sees to.
    traffic.count = flags.options.count.take();
    traffic.run = std::process::id() as u8;

    // A flow belongs to one slice, so more slices than flows would have nothing to do.
    let unchecked = Generator::new(traffic.clone())?;
    let planned = Plan::for_ports(&ports, &flags.options, &unchecked.needs())?.slices.len();
    match flags.options.slices {
        None => flags.options.slices = Some(planned.min(unchecked.flows())),
        Some(slices) if unchecked.flows() == 1 => _ = traffic.flows.get_or_insert(slices as u64),
        Some(_) => {}
    }
    let vlan = traffic.tags.first().map(|tag| tag.id());
    traffic.destination_mac = args.next_hop.resolve(&ports[0], vlan)?;

    if let Some(sink) = &args.trial.sink {
        return crate::trial::run([&ports[0], sink], traffic, flags, &args.trial);
    }
    let generator = Generator::new(traffic)?;
    let finished = flags.run(&ports, move |_| generator.clone())?;
    flags.report(&finished, &Nothing {}).map(|()| ExitCode::SUCCESS)
}
