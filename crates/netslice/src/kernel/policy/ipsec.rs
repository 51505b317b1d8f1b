//! The kernel's IPsec policies (`linux/xfrm.h`).

use super::{Transit, malformed, prefix, word_at};
use crate::sys::errno;
use crate::sys::netlink::{Netlink, attribute};
use netlink_packet_core::{NLM_F_ACK, NLM_F_DUMP};
use netlink_sys::protocols::NETLINK_XFRM;
use netslice_wire::Prefix;
use std::{fmt, io};

const GET_POLICY: u16 = 0x15;
const GET_DEFAULT: u16 = 0x28;
const BLOCK: u8 = 1;
const TEMPLATES: u16 = 5;
const INTERFACE_ID: u16 = 31;
/// `struct xfrm_userpolicy_info`, and the offsets in it.
const INFO_LEN: usize = 168;
const SOURCE: usize = 16;
const FAMILY: usize = 40;
const DESTINATION_LEN: usize = 42;
const SOURCE_LEN: usize = 43;
const DEVICE: usize = 48;
const PRIORITY: usize = 152;
const DIRECTION: usize = 160;
const ACTION: usize = 161;

/// The packets that a policy is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IpsecDirection {
    /// Packets for the host.
    In,
    /// Packets that leave, whether forwarded or the host's own.
    Out,
    /// Packets that have arrived to be forwarded.
    Fwd,
}

/// An entry of the security policy database (SPD), as `ip xfrm policy` shows it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct IpsecPolicy {
    /// The source prefix.
    pub source: Prefix,
    /// The destination prefix.
    pub destination: Prefix,
    /// The packets that the policy is checked against.
    pub direction: IpsecDirection,
    /// The index of the device that the policy is limited to, if any.
    pub device: Option<u32>,
    /// Among matching policies, the one with the lowest number wins.
    pub priority: u32,
    /// Whether the policy drops the packets.
    pub blocks: bool,
    /// Whether the policy requires ESP or AH. A policy that neither blocks nor protects is a
    /// bypass.
    pub protects: bool,
    /// Whether the policy is only for packets that are routed through an XFRM interface.
    pub is_for_interface: bool,
}

pub fn read() -> io::Result<Vec<IpsecPolicy>> {
    let mut netlink = match Netlink::open_protocol(NETLINK_XFRM) {
        Err(error) if errno(&error) == libc::EPROTONOSUPPORT => return Ok(Vec::new()),
        netlink => netlink?,
    };
    let mut policies = Vec::new();
    for reply in netlink.request_raw(GET_POLICY, NLM_F_DUMP, &[])? {
        let direction = match reply.get(DIRECTION) {
            Some(0) => IpsecDirection::In,
            Some(1) => IpsecDirection::Out,
            Some(2) => IpsecDirection::Fwd,
            // Other directions mark per-socket policies.
            _ => continue,
        };
        policies.push(read_policy(&reply, direction).ok_or_else(malformed)?);
    }
    let defaults = match netlink.request_raw(GET_DEFAULT, NLM_F_ACK, &[0; 4]) {
        // Default policies exist only since Linux 5.16.
        Err(error) if errno(&error) == libc::EINVAL => Vec::new(),
        replies => replies?.concat(),
    };
    let directions = [IpsecDirection::In, IpsecDirection::Fwd, IpsecDirection::Out];
    for (direction, action) in directions.into_iter().zip(defaults) {
        if action == BLOCK {
            policies
                .extend([false, true].into_iter().filter_map(|ipv6| block_all(direction, ipv6)));
        }
    }
    Ok(policies)
}

/// The equivalent of a default policy that blocks.
fn block_all(direction: IpsecDirection, ipv6: bool) -> Option<IpsecPolicy> {
    let anywhere = prefix(None, ipv6, 0)?;
    Some(IpsecPolicy {
        source: anywhere,
        destination: anywhere,
        direction,
        device: None,
        priority: u32::MAX,
        blocks: true,
        protects: false,
        is_for_interface: false,
    })
}

fn read_policy(reply: &[u8], direction: IpsecDirection) -> Option<IpsecPolicy> {
    let (info, rest) = reply.split_at_checked(INFO_LEN)?;
    let ipv6 = i32::from(u16::from_ne_bytes([info[FAMILY], info[FAMILY + 1]])) == libc::AF_INET6;
    let device = word_at(info, DEVICE)?;
    Some(IpsecPolicy {
        source: prefix(Some(&info[SOURCE..]), ipv6, info[SOURCE_LEN])?,
        destination: prefix(Some(info), ipv6, info[DESTINATION_LEN])?,
        direction,
        device: (device != 0).then_some(device),
        priority: word_at(info, PRIORITY)?,
        blocks: info[ACTION] == BLOCK,
        protects: attribute(rest, TEMPLATES).is_some(),
        is_for_interface: attribute(rest, INTERFACE_ID).is_some(),
    })
}

impl IpsecPolicy {
    /// Whether the policy could block or protect some of `transit`. `is_foreign` tells whether
    /// forwarded packets may come from a prefix.
    pub(super) fn applies(&self, transit: &Transit, is_foreign: impl Fn(Prefix) -> bool) -> bool {
        let may_match = match self.direction {
            IpsecDirection::In => false,
            IpsecDirection::Out => is_foreign(self.source),
            IpsecDirection::Fwd => is_foreign(self.destination),
        };
        may_match
            && (self.blocks || self.protects)
            && !self.is_for_interface
            && self.device.is_none_or(|device| transit.devices.contains(&device))
    }
}

/// Writes the policy in the notation of `ip xfrm policy`.
impl fmt::Display for IpsecPolicy {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let direction = format!("{:?}", self.direction).to_lowercase();
        let action = if self.blocks { " action block" } else { "" };
        write!(out, "src {} dst {} dir {direction}{action}", self.source, self.destination)
    }
}

/// Describes the first policy that [applies](IpsecPolicy::applies).
pub fn first_that_applies(
    policies: &[IpsecPolicy],
    transit: &Transit,
    is_foreign: impl Fn(Prefix) -> bool,
) -> Option<String> {
    let policy = policies.iter().find(|policy| policy.applies(transit, &is_foreign))?;
    Some(format!("the XFRM policy `{policy}`"))
}
