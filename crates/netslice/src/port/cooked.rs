//! Copies from devices without Ethernet, and from `any`, through a packet socket that strips link headers.
//!
//! The packets of a TUN device stay bare IP. All others get Linux's cooked header (SLL2), as in tcpdump.

use super::classifier::Filter;
use super::packet::{DEFAULT_BLOCK_RING, open_error};
use super::{
    Arrival, Backend, Capabilities, Device, Driver, Host, Intake, LARGE_BURST, Opened, PortSpec,
    Queue, QueueStats, RxSource, RxState, SliceResources,
};
use crate::base::account::{PortCounts, reason};
use crate::base::error::OrExplain;
use crate::frame::{CountedPool, Offloads};
use crate::sys::packet::{Reader, Slot, Socket};
use crate::{Error, ErrorKind, Frame, Result, Time};
use netlink_packet_route::link::LinkLayerType;
use netslice_wire::capture::{Direction, LinkType, MAX_RECORD};
use std::os::fd::AsFd;
use std::sync::Arc;

const SLL2_LEN: usize = 20;
const TAG_LEN: usize = 4;

/// The driver.
#[derive(Clone)]
pub struct Cooked {
    spec: PortSpec,
    /// The index of the device, or zero for all of them.
    device: u32,
    link_type: LinkType,
    intake: Intake,
    /// It runs here, since the kernel's filter would not see the cooked header.
    filter: Option<Filter>,
}

impl Cooked {
    /// The link type that a port gets from this driver, or `None` if it is for another.
    pub fn link_type(spec: &PortSpec, device: Option<&Device>) -> Option<LinkType> {
        match device.map(|device| device.link.layer) {
            _ if !spec.may_be_cooked() => None,
            None => Some(LinkType::LINUX_SLL2),
            Some(LinkLayerType::Ether | LinkLayerType::Loopback) => None,
            Some(LinkLayerType::None) => Some(LinkType::RAW),
            Some(_) => Some(LinkType::LINUX_SLL2),
        }
    }

    pub fn new(spec: PortSpec, device: Option<&Device>, intake: &Intake) -> Result<Self> {
        if !intake.is_of_any_link_type() || !spec.addresses.is_empty() {
            return Err(Error::new(spec, "it can only be captured from")
                .with_kind(ErrorKind::Unsupported)
                .fix("name one Ethernet device"));
        }
        let link_type = Self::link_type(&spec, device).unwrap_or(LinkType::LINUX_SLL2);
        let filter =
            spec.filter().map(|text| Filter::compile(text, link_type, false)).transpose()?;
        let device = device.map_or(0, |device| device.link.index);
        Ok(Cooked { spec, device, link_type, intake: intake.clone(), filter })
    }

    /// Whether a packet goes a way that was asked for. Loopback shows each twice, so one is left out.
    fn wants(&self, slot: &Slot<'_>) -> bool {
        if !slot.outgoing {
            return !self.intake.without_incoming;
        }
        let is_repeated =
            hardware_type(slot) == libc::ARPHRD_LOOPBACK && !self.intake.without_incoming;
        self.intake.outgoing && !is_repeated
    }

    fn header_len(&self, slot: &Slot<'_>) -> usize {
        match self.link_type {
            LinkType::RAW => 0,
            _ => SLL2_LEN + slot.tag.map_or(0, |_| TAG_LEN),
        }
    }
}

fn hardware_type(slot: &Slot<'_>) -> u16 {
    u16::from_ne_bytes([slot.address[8], slot.address[9]])
}

/// Writes the SLL2 header from the slot's `sockaddr_ll`, and behind it the VLAN tag that the kernel has taken out.
fn write_header(slot: &Slot<'_>, out: &mut [u8]) {
    let Some((header, tag_room)) = out.split_first_chunk_mut::<SLL2_LEN>() else { return };
    let [_, _, protocol_high, protocol_low, a, b, c, d, _, _, rest @ ..] = *slot.address;
    let mut protocol = [protocol_high, protocol_low];
    if let Some([kind_high, kind_low, control_high, control_low]) = slot.tag {
        tag_room.copy_from_slice(&[control_high, control_low, protocol_high, protocol_low]);
        protocol = [kind_high, kind_low];
    }
    header[..4].copy_from_slice(&[protocol[0], protocol[1], 0, 0]);
    header[4..8].copy_from_slice(&u32::from_ne_bytes([a, b, c, d]).to_be_bytes());
    header[8..10].copy_from_slice(&hardware_type(slot).to_be_bytes());
    // The packet type, the address's length and the address are alike in both. The kernel does not
    // clear what follows the address.
    header[10..].copy_from_slice(&rest);
    let address_len = usize::from(header[11]).min(8);
    header[12 + address_len..].fill(0);
}

impl Driver for Cooked {
    fn longest_frame(&self) -> usize {
        MAX_RECORD
    }

    /// Only the first slice reads, so that the packets of all devices stay in order.
    fn open(self: Box<Self>, resources: &mut [SliceResources], _: &Host) -> Result<Opened> {
        let spec = &self.spec;
        let socket = Socket::open_cooked().map_err(|error| open_error(spec, &error))?;
        let ring = spec.ring.filter(|&ring| ring > 0).unwrap_or(DEFAULT_BLOCK_RING);
        let reader = Reader::blocks(&socket, ring).or_explain(spec, "set up receiving")?;
        socket.bind(self.device, true).or_explain(spec, "bind to the device")?;
        let socket = Arc::new(socket);
        let mut reader = Some(reader);
        let queue = |_| CookedQueue {
            port: (*self).clone(),
            socket: Arc::clone(&socket),
            reader: reader.take(),
            counts: PortCounts::default(),
            starved: false,
        };
        let queues = resources.iter().map(queue).collect();
        let opened = Opened::new(Backend::Packet, "cooked", "kernel").with_one_queue_each(queues);
        Ok(Opened { queue_count: 1, ..opened })
    }
}

struct CookedQueue {
    port: Cooked,
    socket: Arc<Socket>,
    reader: Option<Reader>,
    counts: PortCounts,
    starved: bool,
}

impl Queue for CookedQueue {
    fn receive(
        &mut self,
        limit: usize,
        arrival: Arrival,
        out: &mut Vec<Frame>,
        pool: &mut CountedPool,
    ) {
        let CookedQueue { port, socket, reader: Some(reader), counts, starved } = self else {
            return;
        };
        let end = out.len() + limit;
        let mut large = 0;
        *starved = false;
        for _ in 0..reader.capacity() {
            let Some(slot) = reader.peek(socket) else { break };
            if out.len() >= end || large >= LARGE_BURST {
                break;
            }
            if port.wants(&slot) {
                let header_len = port.header_len(&slot);
                let len = (header_len + slot.bytes.len()).min(MAX_RECORD);
                let Some(mut frame) = pool.buffers.alloc(len) else {
                    *starved = true;
                    break;
                };
                write_header(&slot, &mut frame[..header_len]);
                frame[header_len..].copy_from_slice(&slot.bytes[..len - header_len]);
                let whole_len = header_len + slot.len;
                if port.filter.as_ref().is_none_or(|filter| filter.matches(&frame, whole_len)) {
                    let direction = if slot.outgoing { Direction::Out } else { Direction::In };
                    frame.set_captured(whole_len.saturating_sub(len), Some(direction));
                    frame.set_link_type(port.link_type);
                    frame.set_origin(
                        arrival.port,
                        slot.unix_nanos.map_or(arrival.time, Time::from_nanos),
                    );
                    counts.count_received(len);
                    large += usize::from(frame.is_large());
                    out.push(frame);
                } else {
                    pool.buffers.free(frame);
                }
            }
            reader.release();
        }
    }

    fn transmit(&mut self, frames: &mut Vec<Frame>, pool: &mut CountedPool) -> usize {
        pool.discard_all(frames.drain(..), reason::READ_ONLY);
        0
    }

    fn capabilities(&self) -> Capabilities {
        let rx_delay = self.reader.as_ref().map(Reader::delay).unwrap_or_default();
        Capabilities { rx_delay, ..Capabilities::new(Offloads::SuperFrames) }
    }

    fn rx_state(&self) -> RxState<'_> {
        let source = self.reader.as_ref().map_or(RxSource::TxOnly, |reader| RxSource::Wire {
            readable: self.socket.as_fd(),
            capacity: reader.capacity(),
        });
        RxState { source, starved: self.starved }
    }

    fn stats(&mut self) -> QueueStats {
        let missed = if self.reader.is_some() { self.socket.missed() } else { 0 };
        PortCounts { missed, ..self.counts }.into()
    }
}
