//! Keeps the VLAN-tagged frames that a packet socket sends in order.
//!
//! For such a frame, `packet_parse_headers` moves the network header behind the tag, but the flow
//! dissector still expects the tag there. It then hashes the IP packet's length. So the frames of
//! one flow get different TX queues, or different queues of fq_codel, and overtake each other.

use super::classifier::{Change, Classifier};
use super::{Device, PortSpec};
use crate::Frame;
use netslice_wire::ether_type;
use netslice_wire::header::Ethernet;
use std::sync::Arc;

#[derive(Clone)]
pub enum TaggedOrder {
    /// The device hands each frame on at once, so no hash matters.
    Unaffected,
    /// A TCX program gives each tagged frame a proper hash, for as long as this exists.
    Hashed(#[expect(dead_code, reason = "dropping it detaches the program")] Arc<Classifier>),
    /// Tagged frames are sent as a protocol that the kernel does not parse, and so all get one
    /// hash. The kernel can then finish no offloads for them.
    Disguised { device: u32 },
}

impl TaggedOrder {
    /// The way that needs no program.
    pub fn without_program(device: &Device) -> Self {
        // A bridge tells a frame's VLAN by its protocol, so there it must keep that.
        if is_plain_veth(device) || device.link.kind.as_deref() == Some("bridge") {
            return TaggedOrder::Unaffected;
        }
        TaggedOrder::Disguised { device: device.link.index }
    }

    /// The best way that the kernel and our privileges allow.
    pub fn best(spec: &PortSpec, device: &Device) -> Self {
        if is_plain_veth(device) {
            return TaggedOrder::Unaffected;
        }
        match Classifier::for_egress(spec, &device.link, Change::SetFlowHash) {
            Ok(program) => TaggedOrder::Hashed(Arc::new(program)),
            Err(_) => Self::without_program(device),
        }
    }

    /// The index of the device, if `frame` is to be disguised.
    #[inline]
    pub fn disguise(&self, frame: &Frame) -> Option<u32> {
        let TaggedOrder::Disguised { device } = *self else { return None };
        let kind = Ethernet::view(frame)?.ether_type();
        matches!(kind, ether_type::VLAN | ether_type::SERVICE_VLAN).then_some(device)
    }
}

/// Whether a device has one queue, and hands each frame to its peer at once.
pub fn is_plain_veth(device: &Device) -> bool {
    device.link.kind.as_deref() == Some("veth") && device.queues().1 == 1
}
