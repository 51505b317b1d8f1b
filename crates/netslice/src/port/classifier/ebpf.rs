//! The numbers of eBPF (RFC 9669) and of `linux/bpf.h` that the translation uses.

use super::program::code;

// Registers. Calls keep r6 to r9 and take their arguments in r1 to r5.
pub const R0: u8 = 0;
pub const R1: u8 = 1;
pub const R2: u8 = 2;
pub const R3: u8 = 3;
pub const R4: u8 = 4;
pub const R5: u8 = 5;
pub const DATA: u8 = R2;
pub const DATA_END: u8 = R3;
pub const CONTEXT: u8 = 6;
pub const A: u8 = 7;
pub const X: u8 = 8;
pub const STACK: u8 = 10;

// Opcodes. Sizes, operations and conditions are the same bits as in classic BPF.
pub const LOAD: u8 = 0x61;
pub const STORE: u8 = 0x63;
pub const STORE_CONSTANT: u8 = 0x62;
pub const LOAD_DOUBLE_WORD: u8 = 0x79;
pub const STORE_WIDE: u8 = 0x7b;
pub const LOAD_WIDE: u8 = 0x18;
pub const ATOMIC_ADD: u8 = 0xdb;
pub const ALU32: u8 = 0x04;
pub const ALU64: u8 = 0x07;
pub const MOV: u8 = 0xb0;
pub const FROM_REGISTER: u8 = 0x08;
pub const FROM_BIG_ENDIAN: u8 = 0xdc;
pub const TO_BIG_ENDIAN: u8 = FROM_BIG_ENDIAN;
pub const JUMP: u8 = 0x05;
pub const JUMP32: u8 = 0x06;
pub const JNE: u8 = 0x50;
pub const CALL: u8 = 0x85;
pub const EXIT: u8 = 0x95;
pub const ADD: u8 = code::ADD as u8;
pub const JEQ: u8 = code::JEQ as u8;
pub const JGT: u8 = code::JGT as u8;

// Helpers, and the meanings of a wide load's source register.
pub const MAP_LOOKUP: i32 = 1;
pub const MONOTONIC_TIME: i32 = 5;
pub const GET_CPU: i32 = 8;
pub const STORE_BYTES: i32 = 9;
pub const REPLACE_L4_CHECKSUM: i32 = 11;
pub const REDIRECT: i32 = 23;
pub const SKB_LOAD_BYTES: i32 = 26;
pub const CHANGE_TAIL: i32 = 38;
pub const ADJUST_HEAD: i32 = 44;
pub const SET_HASH: i32 = 48;
pub const REDIRECT_MAP: i32 = 51;
pub const ADJUST_METADATA: i32 = 54;
pub const XDP_ADJUST_TAIL: i32 = 65;
pub const COARSE_TIME: i32 = 160;
pub const XDP_LENGTH: i32 = 188;
pub const XDP_LOAD_BYTES: i32 = 189;
pub const XDP_STORE_BYTES: i32 = 190;
pub const MAP: u8 = 1;
pub const MAP_VALUE: u8 = 2;
/// The source register of a call that names a kernel function, and not a helper.
pub const KFUNC: u8 = 2;

pub const XDP_DROP: i32 = 1;
pub const XDP_PASS: i32 = 2;
pub const XDP_REDIRECT: i32 = 4;
pub const TCX_NEXT: i32 = -1;
pub const TCX_DROP: i32 = 2;
pub const INGRESS: i32 = 1;
// Offsets in `struct xdp_md` and `struct __sk_buff`.
pub const METADATA: i16 = 8;
pub const RX_QUEUE: i16 = 16;
pub const PACKET_TYPE: i16 = 4;
pub const MARK: i16 = 8;
pub const HAS_VLAN_TAG: i16 = 20;
pub const VLAN_TCI: i16 = 24;
pub const FLOW_HASH: i16 = 68;
pub const GSO_SIZE: i16 = 176;
