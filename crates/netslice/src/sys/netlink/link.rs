//! Network interfaces and their addresses, over rtnetlink.

use super::{Netlink, attribute};
use netlink_packet_core::{NLM_F_ACK, parse_ip, parse_string, parse_u16, parse_u32, parse_u64};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::address::AddressMessage;
use netlink_packet_route::link::{
    LinkAttribute, LinkFlags, LinkHeader, LinkLayerType, LinkMessage, LinkXdp,
};
use netslice_wire::Mac;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd};

/// The length of `struct ifinfomsg`.
pub const LINK_HEADER: usize = 16;
/// The length of `struct ifaddrmsg`.
pub const ADDRESS_HEADER: usize = 8;
const IFLA_XDP_ATTACHED: u16 = 2;
const XDP_ATTACHED_SKB: u8 = 2;
const IFLA_XDP_PROG_ID: u16 = 4;
const XDP_FLAGS_UPDATE_IF_NOEXIST: u32 = 1;

/// The receive and loss counters of `struct rtnl_link_stats64`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Statistics {
    /// Packets that reached the driver.
    pub received: u64,
    /// Packets that the stack then dropped, for lack of a handler or of room.
    pub dropped: u64,
    /// Frames with a bad length, CRC or alignment.
    pub damaged: u64,
    /// Frames that overran the NIC's own memory.
    pub overrun: u64,
    /// Frames that the NIC dropped for want of a buffer in the DMA ring.
    pub missed: u64,
    /// Frames dropped on their way out.
    pub transmit_dropped: u64,
}

/// A network interface, as `ip link` shows it.
#[derive(Clone, Debug, Default)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub layer: LinkLayerType,
    pub up: bool,
    /// Whether the interface is up and has carrier.
    pub running: bool,
    pub mtu: u32,
    pub mac: Mac,
    /// The type of a virtual interface, such as `veth`. A physical one has none.
    pub kind: Option<String>,
    /// The index of the bond, bridge or VRF that the interface belongs to.
    pub master: Option<u32>,
    /// The index of the interface that this one is on, such as a VLAN's trunk, if that is in the
    /// same namespace.
    pub parent: Option<u32>,
    /// The VLAN identifier of a VLAN device.
    pub vlan: Option<u16>,
    /// The routing table of a VRF.
    pub vrf_table: Option<u32>,
    pub group: u32,
    /// How many RX queues the driver has allocated. Fewer may be in use.
    pub allocated_queues: u32,
    /// The ID of the attached XDP program.
    pub xdp_program: Option<u32>,
    /// Whether that program runs in the stack, and not in the driver.
    pub xdp_is_generic: bool,
    pub statistics: Statistics,
}

/// An IP address of an interface, with its prefix length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub device: u32,
    pub ip: IpAddr,
    pub prefix: u8,
}

impl Netlink {
    /// Looks an interface up by its name or by an alternative name.
    pub fn link_named(&mut self, name: &str) -> io::Result<Link> {
        let mut query = LinkMessage::default();
        query.attributes.push(if name.len() < libc::IFNAMSIZ {
            LinkAttribute::IfName(name.into())
        } else {
            LinkAttribute::Other(netlink_packet_core::DefaultNla::new(
                libc::IFLA_ALT_IFNAME,
                [name.as_bytes(), &[0]].concat(),
            ))
        });
        self.one_link(query)
    }

    pub fn link(&mut self, index: u32) -> io::Result<Link> {
        let mut query = LinkMessage::default();
        query.header.index = index;
        self.one_link(query)
    }

    fn one_link(&mut self, query: LinkMessage) -> io::Result<Link> {
        let replies = self.request(Message::GetLink(query), NLM_F_ACK)?;
        replies.iter().find_map(|reply| read_link(reply)).ok_or(io::ErrorKind::InvalidData.into())
    }

    pub fn links(&mut self) -> io::Result<Vec<Link>> {
        let replies = self.dump(&Message::GetLink(LinkMessage::default()))?;
        Ok(replies.iter().filter_map(|reply| read_link(reply)).collect())
    }

    pub fn addresses(&mut self) -> io::Result<Vec<Address>> {
        let replies = self.dump(&Message::GetAddress(AddressMessage::default()))?;
        Ok(replies.iter().filter_map(|reply| read_address(reply)).collect())
    }

    /// Brings a device up, and sets the length of its transmit queue and its MTU.
    pub fn bring_up(&mut self, index: u32, queue: Option<u32>, mtu: Option<u32>) -> io::Result<()> {
        let mut link = LinkMessage::default();
        link.header.index = index;
        link.header.flags = LinkFlags::Up;
        link.header.change_mask = LinkFlags::Up;
        if let Some(len) = queue {
            link.attributes.push(LinkAttribute::TxQueueLen(len));
        }
        if let Some(mtu) = mtu {
            link.attributes.push(LinkAttribute::Mtu(mtu));
        }
        self.execute(Message::SetLink(link), 0)
    }

    /// The kernel's reason for refusing to attach `program`. `BPF_LINK_CREATE` returns only an
    /// errno, so this repeats the request over netlink for its extended ACK, and detaches the
    /// program if that succeeds.
    pub fn explain_xdp_refusal(
        &mut self,
        device: u32,
        program: impl AsFd,
        flags: u32,
    ) -> Option<String> {
        let mut set = |program, flags| {
            let mut link = LinkMessage::default();
            link.header.index = device;
            let xdp = vec![LinkXdp::Fd(program), LinkXdp::Flags(flags)];
            link.attributes.push(LinkAttribute::Xdp(xdp));
            self.request(Message::SetLink(link), NLM_F_ACK)
        };
        match set(program.as_fd().as_raw_fd(), flags | XDP_FLAGS_UPDATE_IF_NOEXIST) {
            Ok(_) => set(-1, flags).err()?.extended_ack,
            Err(failure) => failure.extended_ack,
        }
    }
}

fn read_link(payload: &[u8]) -> Option<Link> {
    let header = LinkHeader::parse(payload).ok()?;
    let get = |kind| attribute(&payload[LINK_HEADER..], kind);
    let nested = |outer, inner| attribute(get(outer)?, inner);
    let number = |value: Option<&[u8]>| parse_u32(value?).ok();
    let count = |field: usize| {
        let bytes = get(libc::IFLA_STATS64).and_then(|all| all.get(8 * field..8 * field + 8));
        bytes.and_then(|count| parse_u64(count).ok()).unwrap_or(0)
    };
    let kind =
        nested(libc::IFLA_LINKINFO, libc::IFLA_INFO_KIND).and_then(|it| parse_string(it).ok());
    // Attribute 1 is the identifier of a VLAN, and the table of a VRF.
    let first_setting = |wanted: &str| {
        let settings = nested(libc::IFLA_LINKINFO, libc::IFLA_INFO_DATA)?;
        attribute(settings, 1).filter(|_| kind.as_deref() == Some(wanted))
    };
    let parent_is_elsewhere = get(libc::IFLA_LINK_NETNSID).is_some();
    Some(Link {
        index: header.index,
        name: parse_string(get(libc::IFLA_IFNAME)?).ok()?,
        layer: header.link_layer_type,
        up: header.flags.contains(LinkFlags::Up),
        running: header.flags.contains(LinkFlags::Running),
        mtu: number(get(libc::IFLA_MTU))?,
        mac: Mac(get(libc::IFLA_ADDRESS).and_then(|mac| mac.try_into().ok()).unwrap_or_default()),
        vlan: first_setting("vlan").and_then(|id| parse_u16(id).ok()),
        vrf_table: number(first_setting("vrf")),
        group: number(get(libc::IFLA_GROUP)).unwrap_or(0),
        kind,
        parent: if parent_is_elsewhere { None } else { number(get(libc::IFLA_LINK)) },
        master: number(get(libc::IFLA_MASTER)),
        allocated_queues: number(get(libc::IFLA_NUM_RX_QUEUES)).unwrap_or(1),
        xdp_program: number(nested(libc::IFLA_XDP, IFLA_XDP_PROG_ID)),
        xdp_is_generic: nested(libc::IFLA_XDP, IFLA_XDP_ATTACHED) == Some(&[XDP_ATTACHED_SKB]),
        // The numbers are the positions of the fields in `struct rtnl_link_stats64`.
        statistics: Statistics {
            received: count(0),
            dropped: count(6),
            damaged: count(10) + count(12) + count(13),
            overrun: count(11) + count(14),
            missed: count(15),
            transmit_dropped: count(7),
        },
    })
}

fn read_address(payload: &[u8]) -> Option<Address> {
    let (&[_, prefix, _, _, device @ ..], rest) = payload.split_first_chunk::<ADDRESS_HEADER>()?;
    // On a point-to-point link, IFA_ADDRESS is the peer's.
    let ip = attribute(rest, libc::IFA_LOCAL).or_else(|| attribute(rest, libc::IFA_ADDRESS))?;
    Some(Address { device: u32::from_ne_bytes(device), ip: parse_ip(ip).ok()?, prefix })
}
