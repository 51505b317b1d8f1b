//! Devices and addresses, over netlink, so that the demo needs no other program.

use crate::{Namespace, wait_until};
use netlink_packet_core::{
    NLM_F_ACK, NLM_F_CREATE, NLM_F_REQUEST, NLMSG_ERROR, NetlinkBuffer, NetlinkMessage,
};
use netlink_packet_route::address::{AddressAttribute, AddressMessage};
use netlink_packet_route::link::{
    InfoData, InfoKind, InfoVeth, LinkAttribute, LinkFlags, LinkHeader, LinkInfo, LinkMessage,
};
use netlink_packet_route::route::{RouteAttribute, RouteHeader, RouteMessage, RouteType};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use netlink_sys::{Socket, protocols::NETLINK_ROUTE};
use std::io;
use std::net::IpAddr;
use std::os::fd::AsRawFd;

fn link(name: &str, attributes: impl IntoIterator<Item = LinkAttribute>) -> LinkMessage {
    let mut link = LinkMessage::default();
    link.attributes = [LinkAttribute::IfName(name.into())].into_iter().chain(attributes).collect();
    link
}

fn family(ip: IpAddr) -> AddressFamily {
    if ip.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}

impl Namespace {
    /// Makes a veth pair from `name` here to `peer` in `other`, and waits until both ends are up.
    pub fn veth(&self, name: &str, other: &Namespace, peer: &str, queues: u32) -> io::Result<()> {
        let queues = [LinkAttribute::NumRxQueues(queues), LinkAttribute::NumTxQueues(queues)];
        let mut far = link(peer, queues.clone());
        far.attributes.push(LinkAttribute::NetNsFd(other.0.as_raw_fd()));
        let mut near = link(name, queues);
        near.attributes.push(LinkAttribute::LinkInfo(vec![
            LinkInfo::Kind(InfoKind::Veth),
            LinkInfo::Data(InfoData::Veth(InfoVeth::Peer(far))),
        ]));
        self.request(Message::NewLink(near))?;
        self.set_up(name, true)?;
        other.set_up(peer, true)?;
        self.await_running(name)?;
        other.await_running(peer)
    }

    /// Joins `members` with a kernel bridge.
    pub fn kernel_bridge(&self, name: &str, members: &[&str]) -> io::Result<()> {
        let kind = LinkAttribute::LinkInfo(vec![LinkInfo::Kind(InfoKind::Bridge)]);
        self.request(Message::NewLink(link(name, [kind])))?;
        let bridge = LinkAttribute::Controller(self.header(name)?.index);
        for member in members {
            self.request(Message::SetLink(link(member, [bridge.clone()])))?;
        }
        // Where the kernel has bridge netfilter it is on by default, and only slows the bridge.
        for table in ["iptables", "ip6tables", "arptables"] {
            let _ = self.sysctl(&format!("bridge/bridge-nf-call-{table}"), "0");
        }
        self.set_up(name, true)?;
        self.await_running(name)
    }

    /// Brings a device up or down.
    pub fn set_up(&self, name: &str, up: bool) -> io::Result<()> {
        let mut change = link(name, []);
        change.header.change_mask = LinkFlags::Up;
        change.header.flags.set(LinkFlags::Up, up);
        self.request(Message::SetLink(change)).map(drop)
    }

    /// Waits until a device is up and has carrier.
    pub fn await_running(&self, name: &str) -> io::Result<()> {
        let running =
            || self.header(name).is_ok_and(|link| link.flags.contains(LinkFlags::Running));
        wait_until(&format!("carrier on {name}"), running)
    }

    /// Gives a device an address, and waits until a socket can be bound to it.
    pub fn add_address(&self, name: &str, ip: IpAddr, prefix: u8) -> io::Result<()> {
        let mut address = AddressMessage::default();
        address.header.family = family(ip);
        address.header.index = self.header(name)?.index;
        address.header.prefix_len = prefix;
        address.attributes = vec![AddressAttribute::Local(ip), AddressAttribute::Address(ip)];
        self.request(Message::NewAddress(address))?;
        let mut end = std::net::SocketAddr::new(ip, 0);
        if let std::net::SocketAddr::V6(end) = &mut end {
            end.set_scope_id(self.header(name)?.index);
        }
        wait_until("the address to be usable", || {
            self.run(|| std::net::UdpSocket::bind(end)).is_ok()
        })
    }

    /// Adds the default route of `gateway`'s family.
    pub fn add_default_route(&self, gateway: IpAddr) -> io::Result<()> {
        let mut route = RouteMessage::default();
        route.header.address_family = family(gateway);
        route.header.table = RouteHeader::RT_TABLE_MAIN;
        route.header.kind = RouteType::Unicast;
        route.attributes.push(RouteAttribute::Gateway(gateway.into()));
        self.request(Message::NewRoute(route)).map(drop)
    }

    fn header(&self, name: &str) -> io::Result<LinkHeader> {
        LinkHeader::parse(&self.request(Message::GetLink(link(name, [])))?)
            .map_err(io::Error::other)
    }

    /// Sends one rtnetlink request, and returns the payload of the first reply.
    fn request(&self, message: Message) -> io::Result<Vec<u8>> {
        let creates =
            matches!(message, Message::NewLink(_) | Message::NewAddress(_) | Message::NewRoute(_));
        let mut message = NetlinkMessage::from(message);
        message.header.flags = NLM_F_REQUEST | NLM_F_ACK | if creates { NLM_F_CREATE } else { 0 };
        message.finalize();
        let mut bytes = vec![0; message.buffer_len()];
        message.serialize(&mut bytes);
        let socket = self.run(|| Socket::new(NETLINK_ROUTE))?;
        socket.send(&bytes, 0)?;
        let (reply, _) = socket.recv_from_full()?;
        let reply = NetlinkBuffer::new_checked(&reply[..]).map_err(io::Error::other)?;
        match reply.payload().first_chunk().map(|code| i32::from_ne_bytes(*code)) {
            Some(code @ ..0) if reply.message_type() == NLMSG_ERROR => {
                Err(io::Error::from_raw_os_error(-code))
            }
            _ => Ok(reply.payload().to_vec()),
        }
    }
}
