//! The netlink wire format (`netlink(7)`): messages, and the type-length-value attributes in them.

use netlink_packet_core::{NLM_F_REQUEST, NetlinkBuffer, NlasIterator};

/// The length of `struct nlmsghdr`.
const MESSAGE_HEADER: usize = 16;
/// The length of `struct nlattr`.
const ATTRIBUTE_HEADER: usize = 4;

/// Encodes a request of the message type `kind`. Its sequence number and port ID are zero.
pub fn encode_request(kind: u16, flags: u16, payload: &[u8]) -> Vec<u8> {
    let len = MESSAGE_HEADER + payload.len();
    let mut bytes = vec![0; len];
    let mut message = NetlinkBuffer::new(&mut bytes[..]);
    message.set_length(len as u32);
    message.set_message_type(kind);
    message.set_flags(NLM_F_REQUEST | flags);
    message.payload_mut().copy_from_slice(payload);
    bytes
}

/// Encodes an attribute, padded to a multiple of four bytes.
pub fn encode_attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let len = ATTRIBUTE_HEADER + value.len();
    let mut encoded = [&(len as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    encoded.resize(len.next_multiple_of(4), 0);
    encoded
}

/// The messages of one datagram.
pub fn messages(mut rest: &[u8]) -> impl Iterator<Item = NetlinkBuffer<&[u8]>> {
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
        Some((kind, attribute.into_inner().get(ATTRIBUTE_HEADER..len)?))
    })
}

/// The value of the first attribute of the type `kind`.
pub fn attribute(bytes: &[u8], kind: u16) -> Option<&[u8]> {
    attributes(bytes).find(|&(found, _)| found == kind).map(|(_, value)| value)
}
