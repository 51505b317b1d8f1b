//! What a driver offers to XDP and AF_XDP, from the generic netlink family `netdev`.

use super::message::encode_attribute;
use super::{Netlink, attribute};
use netlink_packet_core::{NLM_F_ACK, parse_u32, parse_u64};
use netlink_sys::protocols::NETLINK_GENERIC;

const GENL_ID_CTRL: u16 = 0x10;
const CTRL_CMD_GETFAMILY: u8 = 3;
const CTRL_ATTR_FAMILY_ID: u16 = 1;
const CTRL_ATTR_FAMILY_NAME: u16 = 2;

// The rest is from `linux/netdev.h`.
const CMD_DEV_GET: u8 = 1;
const A_DEV_IFINDEX: u16 = 1;
const A_DEV_XDP_FEATURES: u16 = 3;
const A_DEV_XDP_ZC_MAX_SEGS: u16 = 4;
const A_DEV_XDP_RX_METADATA_FEATURES: u16 = 5;
const A_DEV_XSK_FEATURES: u16 = 6;

const XDP_ACT_REDIRECT: u64 = 1 << 1;
const XDP_ACT_NDO_XMIT: u64 = 1 << 2;
const XDP_ACT_XSK_ZEROCOPY: u64 = 1 << 3;
const XDP_ACT_RX_SG: u64 = 1 << 5;
const XDP_RX_METADATA_TIMESTAMP: u64 = 1;
const XDP_RX_METADATA_VLAN_TAG: u64 = 1 << 2;
const XSK_FLAGS_TX_CHECKSUM: u64 = 1 << 1;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct XdpFeatures {
    /// Whether a program in the driver can redirect frames to a socket.
    pub native: bool,
    /// Whether that program can be given frames of several buffers.
    pub multi_buffer: bool,
    /// Whether a program on another device can redirect frames out of this one.
    pub redirect_target: bool,
    pub zero_copy: bool,
    pub multi_buffer_zero_copy: bool,
    /// Whether a kfunc gives the NIC's timestamp of a frame.
    pub rx_timestamps: bool,
    /// Whether a kfunc gives the VLAN tag that was stripped from a frame.
    pub rx_vlan_tags: bool,
    /// Whether the NIC finishes checksums in zero-copy.
    pub tx_checksums: bool,
}

/// The features of the device with this index, which the kernel reports since Linux 6.3.
pub fn xdp_features(device: u32) -> Option<XdpFeatures> {
    let mut netlink = Netlink::open_protocol(NETLINK_GENERIC).ok()?;
    let name = encode_attribute(CTRL_ATTR_FAMILY_NAME, b"netdev\0");
    let reply = generic_command(&mut netlink, GENL_ID_CTRL, CTRL_CMD_GETFAMILY, &name)?;
    let family = u16::from_ne_bytes(attribute(&reply, CTRL_ATTR_FAMILY_ID)?.try_into().ok()?);

    let index = encode_attribute(A_DEV_IFINDEX, &device.to_ne_bytes());
    let reply = generic_command(&mut netlink, family, CMD_DEV_GET, &index)?;
    let bits = |name| parse_u64(attribute(&reply, name)?).ok();
    let actions = bits(A_DEV_XDP_FEATURES)?;
    let rx_metadata = bits(A_DEV_XDP_RX_METADATA_FEATURES).unwrap_or(0);
    let segments = attribute(&reply, A_DEV_XDP_ZC_MAX_SEGS).and_then(|it| parse_u32(it).ok());
    Some(XdpFeatures {
        native: actions & XDP_ACT_REDIRECT != 0,
        multi_buffer: actions & XDP_ACT_RX_SG != 0,
        redirect_target: actions & XDP_ACT_NDO_XMIT != 0,
        zero_copy: actions & XDP_ACT_XSK_ZEROCOPY != 0,
        multi_buffer_zero_copy: segments.is_some_and(|segments| segments > 1),
        rx_timestamps: rx_metadata & XDP_RX_METADATA_TIMESTAMP != 0,
        rx_vlan_tags: rx_metadata & XDP_RX_METADATA_VLAN_TAG != 0,
        tx_checksums: bits(A_DEV_XSK_FEATURES).unwrap_or(0) & XSK_FLAGS_TX_CHECKSUM != 0,
    })
}

/// Sends a generic netlink command, and returns the attributes of its one reply.
fn generic_command(
    netlink: &mut Netlink,
    family: u16,
    command: u8,
    attributes: &[u8],
) -> Option<Vec<u8>> {
    const VERSION: u8 = 1;
    // This is `struct genlmsghdr`.
    let header = [command, VERSION, 0, 0];
    let replies =
        netlink.request_raw(family, NLM_F_ACK, &[&header[..], attributes].concat()).ok()?;
    Some(replies.first()?.get(header.len()..)?.to_vec())
}
