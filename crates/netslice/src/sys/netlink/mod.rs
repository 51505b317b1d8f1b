//! Links and addresses, over rtnetlink.
//!
//! Replies are read attribute by attribute, so that one which a newer kernel added or lengthened
//! cannot spoil the rest.

mod edit;
mod local;
mod routing;

pub use edit::*;
pub use local::{Changes, LocalRoute};
pub use routing::Subscription;

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer,
    NetlinkMessage, NlasIterator, parse_ip, parse_string, parse_u32, parse_u64,
};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::address::AddressMessage;
use netlink_packet_route::link::{
    LinkAttribute, LinkFlags, LinkHeader, LinkLayerType, LinkMessage, LinkXdp,
};
use netlink_sys::{Socket, protocols::NETLINK_ROUTE};
use netslice_wire::Mac;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd};

const MESSAGE_HEADER: usize = 16;
const LINK_HEADER: usize = 16;
const ADDRESS_HEADER: usize = 8;
/// The error number and the header of the request, before an error's attributes.
const ERROR_HEADER: usize = 20;
const NLMSGERR_ATTR_MSG: u16 = 1;
const IFLA_XDP_PROG_ID: u16 = 4;
const XDP_FLAGS_UPDATE_IF_NOEXIST: u32 = 1;
const GENERIC_CONTROL: u16 = 0x10;

/// Of `struct rtnl_link_stats64`, the packets that came and the ways in which they were lost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Statistics {
    /// Packets that reached the driver.
    pub received: u64,
    /// Those that the stack then had no use or no room for.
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

#[derive(Clone, Debug, Default)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub layer: LinkLayerType,
    pub up: bool,
    /// Up, and with carrier.
    pub running: bool,
    pub mtu: u32,
    pub mac: Mac,
    /// Such as `veth`. Hardware has none.
    pub kind: Option<String>,
    /// The index of the bond, bridge or VRF that it belongs to.
    pub master: Option<u32>,
    pub allocated_queues: u32,
    pub xdp_program: Option<u32>,
    pub statistics: Statistics,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub device: u32,
    pub ip: IpAddr,
    pub prefix: u8,
}

/// A refused request, with the kernel's own words if it had any.
struct Refusal {
    error: io::Error,
    text: Option<String>,
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        Refusal { error, text: None }
    }
}

/// Speaks to the network namespace that it was opened in.
#[derive(Debug)]
pub struct Netlink(Socket);

impl Netlink {
    pub fn open() -> io::Result<Self> {
        Self::open_protocol(NETLINK_ROUTE)
    }

    /// For another part of the kernel than routing, only [`ask`](Self::ask) makes sense.
    pub fn open_protocol(protocol: isize) -> io::Result<Self> {
        let mut socket = Socket::new(protocol)?;
        socket.bind_auto()?;
        socket.set_ext_ack(true)?;
        socket.set_cap_ack(true)?;
        Ok(Netlink(socket))
    }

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
        let replies = self.request(Message::GetLink(query), NLM_F_ACK).map_err(|no| no.error)?;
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
        link.attributes.extend(
            queue.map(LinkAttribute::TxQueueLen).into_iter().chain(mtu.map(LinkAttribute::Mtu)),
        );
        self.request(Message::SetLink(link), NLM_F_ACK).map(drop).map_err(|no| no.error)
    }

    /// Why the kernel will not attach `program`. A BPF link has no way to say, so this makes the
    /// same request over netlink, and takes it back should it succeed.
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
            Ok(_) => set(-1, flags).err()?.text,
            Err(refusal) => refusal.text,
        }
    }

    /// A dump that a change interrupted may lack entries, so it is taken again.
    fn dump(&mut self, query: &Message) -> io::Result<Vec<Vec<u8>>> {
        loop {
            match self.request(query.clone(), NLM_F_DUMP) {
                Err(refusal) if refusal.error.kind() == io::ErrorKind::Interrupted => {}
                result => return result.map_err(|refusal| refusal.error),
            }
        }
    }

    /// Sends a message of this type, and returns the payloads of the replies. `flags` has either
    /// `NLM_F_DUMP` or `NLM_F_ACK`.
    pub fn ask(&mut self, kind: u16, flags: u16, payload: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        loop {
            let mut replies = Vec::new();
            match self.ask_once(kind, flags, payload, &mut replies) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                outcome => return outcome.map(|()| replies),
            }
        }
    }

    /// A dump that is not taken again if a change interrupts it, for a caller that hears of changes.
    pub fn dump_once(&mut self, kind: u16, payload: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        let mut replies = Vec::new();
        match self.ask_once(kind, NLM_F_DUMP, payload, &mut replies) {
            Err(error) if error.kind() != io::ErrorKind::Interrupted => Err(error),
            _ => Ok(replies),
        }
    }

    fn ask_once(
        &mut self,
        kind: u16,
        flags: u16,
        payload: &[u8],
        replies: &mut Vec<Vec<u8>>,
    ) -> io::Result<()> {
        let mut bytes = vec![0; MESSAGE_HEADER + payload.len()];
        let mut message = NetlinkBuffer::new(&mut bytes[..]);
        message.set_length((MESSAGE_HEADER + payload.len()) as u32);
        message.set_message_type(kind);
        message.set_flags(NLM_F_REQUEST | flags);
        message.payload_mut().copy_from_slice(payload);
        self.exchange(&bytes, |_, reply| replies.push(reply.to_vec())).map_err(|no| no.error)
    }

    /// Sends `message`, and returns the payloads of the replies.
    fn request(&mut self, message: Message, flags: u16) -> Result<Vec<Vec<u8>>, Refusal> {
        let mut replies = Vec::new();
        self.request_each(message, flags, |_, reply| replies.push(reply.to_vec())).map(|()| replies)
    }

    /// Sends `message`, and calls `each` with the type and payload of each reply.
    fn request_each(
        &mut self,
        message: Message,
        flags: u16,
        each: impl FnMut(u16, &[u8]),
    ) -> Result<(), Refusal> {
        let mut message = NetlinkMessage::from(message);
        message.header.flags = NLM_F_REQUEST | flags;
        message.finalize();
        let mut bytes = vec![0; message.buffer_len()];
        message.serialize(&mut bytes);
        self.exchange(&bytes, each)
    }

    fn exchange(
        &mut self,
        request: &[u8],
        mut each: impl FnMut(u16, &[u8]),
    ) -> Result<(), Refusal> {
        self.0.send(request, 0)?;
        let mut interrupted = false;
        loop {
            let (datagram, _) = self.0.recv_from_full()?;
            for reply in messages(&datagram) {
                interrupted |= reply.flags() & NLM_F_DUMP_INTR != 0;
                match reply.message_type() {
                    NLMSG_DONE if interrupted => Err(io::Error::from(io::ErrorKind::Interrupted))?,
                    // A dump that has failed half-way ends like any other, but with an errno.
                    NLMSG_DONE => {
                        match reply.payload().first_chunk().copied().map(i32::from_ne_bytes) {
                            Some(code @ ..0) => {
                                Err(io::Error::from_raw_os_error(code.saturating_neg()))?
                            }
                            _ => return Ok(()),
                        }
                    }
                    NLMSG_ERROR => return read_refusal(reply.payload()).map_or(Ok(()), Err),
                    kind => each(kind, reply.payload()),
                }
            }
        }
    }
}

/// A device's `NETDEV_XDP_ACT_` bits, which the kernel tells since Linux 6.3.
pub fn xdp_features(device: u32) -> Option<u64> {
    let socket = Socket::new(netlink_sys::protocols::NETLINK_GENERIC).ok()?;
    // One command with one attribute, answered by one message. Returns that message's attributes.
    let ask = |family: u16, command: u8, kind: u16, value: &[u8]| {
        let len = 24 + value.len().next_multiple_of(4);
        let mut message =
            [(len as u32).to_ne_bytes(), [0; 4], [0; 4], [0; 4], [command, 1, 0, 0]].concat();
        message[4..8].copy_from_slice([family, NLM_F_REQUEST].map(u16::to_ne_bytes).as_flattened());
        message.extend(
            [4 + value.len() as u16, kind].map(u16::to_ne_bytes).as_flattened().iter().chain(value),
        );
        message.resize(len, 0);
        socket.send(&message, 0).ok()?;
        let (reply, _) = socket.recv_from_full().ok()?;
        let reply = NetlinkBuffer::new_checked(&reply[..])
            .ok()
            .filter(|reply| reply.message_type() == family)?;
        Some(reply.payload().get(4..)?.to_vec())
    };
    let family = attribute(&ask(GENERIC_CONTROL, 3, 2, b"netdev\0")?, 1)?.try_into().ok()?;
    parse_u64(attribute(&ask(u16::from_ne_bytes(family), 1, 1, &device.to_ne_bytes())?, 3)?).ok()
}

/// The messages of one datagram.
fn messages(mut rest: &[u8]) -> impl Iterator<Item = NetlinkBuffer<&[u8]>> {
    std::iter::from_fn(move || {
        let message = NetlinkBuffer::new_checked(rest).ok()?;
        rest = rest.get(message.length().next_multiple_of(4) as usize..).unwrap_or_default();
        Some(message)
    })
}

/// The type and the value of each attribute.
pub fn attributes(bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    NlasIterator::new(bytes).map_while(|attribute| {
        let attribute = attribute.ok()?;
        let kind = attribute.kind();
        let len = attribute.length().into();
        Some((kind, attribute.into_inner().get(4..len)?))
    })
}

pub fn attribute(bytes: &[u8], kind: u16) -> Option<&[u8]> {
    attributes(bytes).find(|&(found, _)| found == kind).map(|(_, value)| value)
}

fn read_refusal(payload: &[u8]) -> Option<Refusal> {
    let code = i32::from_ne_bytes(*payload.first_chunk()?);
    let text = payload.get(ERROR_HEADER..).and_then(|rest| attribute(rest, NLMSGERR_ATTR_MSG));
    (code != 0).then(|| Refusal {
        error: io::Error::from_raw_os_error(-code),
        text: text.and_then(|text| parse_string(text).ok()),
    })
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
    Some(Link {
        index: header.index,
        name: parse_string(get(libc::IFLA_IFNAME)?).ok()?,
        layer: header.link_layer_type,
        up: header.flags.contains(LinkFlags::Up),
        running: header.flags.contains(LinkFlags::Running),
        mtu: number(get(libc::IFLA_MTU))?,
        mac: Mac(get(libc::IFLA_ADDRESS).and_then(|mac| mac.try_into().ok()).unwrap_or_default()),
        kind: nested(libc::IFLA_LINKINFO, libc::IFLA_INFO_KIND)
            .and_then(|kind| parse_string(kind).ok()),
        master: number(get(libc::IFLA_MASTER)),
        allocated_queues: number(get(libc::IFLA_NUM_RX_QUEUES)).unwrap_or(1),
        xdp_program: number(nested(libc::IFLA_XDP, IFLA_XDP_PROG_ID)),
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
