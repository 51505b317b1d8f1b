//! Sending super-frames that are inside a UDP tunnel, without cutting them up.
//!
//! A packet socket's virtio-net header cannot describe them, but since Linux 6.17 a TAP's can.
//! So they are written to a TAP, whose TCX program sends them out of the port's own device.

use super::classifier::{Classifier, Take};
use super::hand_back::redirect_input;
use super::{Device, Host, PortSpec, virtio};
use crate::base::error::OrExplain;
use crate::sys::tap::{Tap, TunnelHeader};
use crate::{Frame, Result};
use netslice_wire::Segments;
use std::io;

const GSO_UDP_TUNNEL_IPV4: u8 = 0x20;
const GSO_UDP_TUNNEL_IPV6: u8 = 0x40;
const UDP_TUNNEL_CHECKSUM: u8 = 8;

/// The way out of one device for such frames. All threads share it.
pub struct TunnelTap {
    _redirect: Classifier,
    tap: Tap,
}

impl TunnelTap {
    pub fn open(spec: &PortSpec, wire: &Device, host: &Host) -> Result<Self> {
        let (tap, name) = Tap::open("tunnelgso%d", false).or_explain(spec, "open a TAP device")?;
        tap.use_tunnel_headers().or_explain(spec, "offload tunnels, which needs Linux 6.17")?;
        let redirect = redirect_input(spec, &name, Take::LeaveBy(wire.link.index), host)?;
        Ok(TunnelTap { _redirect: redirect, tap })
    }

    /// The header for `frame`, if that is a super-frame inside a UDP tunnel.
    #[inline]
    pub fn header(frame: &Frame) -> Option<TunnelHeader> {
        let offload = frame.offload();
        offload.segment_size()?;
        let segments = Segments::new(frame, offload).ok().filter(Segments::is_tunnelled)?;
        let outer = frame.packet().ok()?;
        let inner_network = segments.network_offset();
        let inner = netslice_wire::Packet::parse_at(&**frame, inner_network, offload).ok()?;
        let mut virtio = virtio::header_for(offload, Some(&inner));
        virtio.gso_type |=
            if outer.ipv6().is_some() { GSO_UDP_TUNNEL_IPV6 } else { GSO_UDP_TUNNEL_IPV4 };
        if outer.udp()?.checksum() != 0 {
            virtio.flags |= UDP_TUNNEL_CHECKSUM;
        }
        Some(TunnelHeader {
            virtio,
            unused: [0; 5],
            outer_transport: outer.transport_offset() as u16,
            inner_network: inner_network as u16,
        })
    }

    /// The kernel sends the frame within this call, so it keeps its place among those of the packet socket.
    pub fn write(&self, header: &TunnelHeader, frame: &[u8]) -> io::Result<()> {
        self.tap.write_tunnelled(header, frame)
    }
}
