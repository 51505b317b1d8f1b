//! The attribute numbers of nftables (`NFTA_*` in `linux/netfilter/nf_tables.h`), and their encoding.

use crate::sys::netlink::message::encode_attribute;

const NLA_F_NESTED: u16 = 1 << 15;

/// The first attribute of every message names the table.
pub const TABLE_NAME: u16 = 1;
pub const TABLE_FLAGS: u16 = 2;
pub const TABLE_F_DORMANT: u32 = 1;
pub const TABLE_F_OWNER: u32 = 2;
pub const CHAIN_NAME: u16 = 3;
pub const CHAIN_HOOK: u16 = 4;
pub const CHAIN_POLICY: u16 = 5;
pub const CHAIN_TYPE: u16 = 7;
pub const HOOK_NUMBER: u16 = 1;
pub const HOOK_PRIORITY: u16 = 2;
pub const HOOK_DEVICE: u16 = 3;
pub const HOOK_DEVICES: u16 = 4;
pub const DEVICE_PREFIX: u16 = 2;
pub const RULE_CHAIN: u16 = 2;
pub const RULE_HANDLE: u16 = 3;
pub const RULE_EXPRESSIONS: u16 = 4;
pub const SET_NAME: u16 = 2;
pub const SET_FLAGS: u16 = 3;
pub const SET_KEY_TYPE: u16 = 4;
pub const SET_KEY_LEN: u16 = 5;
pub const SET_ID: u16 = 10;
pub const SET_ELEMENTS: u16 = 3;
pub const ELEMENT_KEY: u16 = 1;
pub const ELEMENT_FLAGS: u16 = 3;
pub const LIST_ENTRY: u16 = 1;
pub const DATA_VALUE: u16 = 1;
pub const DATA_VERDICT: u16 = 2;
pub const EXPRESSION_NAME: u16 = 1;
pub const EXPRESSION_DATA: u16 = 2;
pub const COUNTER_PACKETS: u16 = 2;

/// Encodes a number. Unlike rtnetlink, nftables uses network byte order.
pub fn encode_u32(kind: u16, value: u32) -> Vec<u8> {
    encode_attribute(kind, &value.to_be_bytes())
}

pub fn encode_string(kind: u16, value: &str) -> Vec<u8> {
    encode_attribute(kind, &[value.as_bytes(), &[0]].concat())
}

pub fn encode_nested(kind: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    encode_attribute(kind | NLA_F_NESTED, &attributes.concat())
}
