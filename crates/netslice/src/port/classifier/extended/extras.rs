//! What the XDP program does besides classifying: it stamps frames, and puts back the VLAN tags
//! that the NIC has stripped. Both can use the driver's kfuncs (`xdp-rx-metadata.rst`).

use super::{KEY, Translator};
use crate::port::classifier::ebpf::*;
use crate::port::classifier::program::code;
use crate::sys::{btf, netlink::XdpFeatures};

/// A stamp is three words in front of the frame: the NIC's time or zero, the kernel's monotonic
/// time, and the XOR of that with [`STAMP_CHECK`], which tells a stamp from stale bytes.
pub const STAMP_LEN: usize = 24;
pub const STAMP_CHECK: u64 = 0x6e73_7473;

/// The stack offset of the NIC's time.
const NIC_TIME: i16 = KEY - 8;
/// The stack offset of a tag: its protocol in network order, and its TCI in the host's.
const TAG: i16 = NIC_TIME - 4;
/// The stack offset of a word that is 1 once the tag is in the frame.
const IS_INSERTED: i16 = TAG - 4;

const MACS_LEN: i16 = 12;
const TAG_LEN: i16 = 4;
const HALF: u8 = code::HALF as u8;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extras {
    pub stamps: bool,
    /// The ID of the kfunc that gives the NIC's time for a stamp.
    pub nic_time: Option<u32>,
    /// The ID of the kfunc that gives a stripped tag.
    pub vlan_tag: Option<u32>,
}

impl Extras {
    /// All that is of use with a driver that has these features.
    pub fn offered(features: XdpFeatures, stamps: bool) -> Self {
        let wants_nic_time = stamps && features.rx_timestamps;
        let mut extras = Extras { stamps, ..Extras::default() };
        if wants_nic_time || features.rx_vlan_tags {
            let names = ["bpf_xdp_metadata_rx_timestamp", "bpf_xdp_metadata_rx_vlan_tag"];
            let [nic_time, vlan_tag] = btf::kernel_functions(names);
            extras.nic_time = if wants_nic_time { nic_time } else { None };
            extras.vlan_tag = if features.rx_vlan_tags { vlan_tag } else { None };
        }
        extras
    }

    /// These extras, and then the lesser sets to try if the kernel refuses them. None is empty.
    pub fn best_first(self) -> impl Iterator<Item = Extras> {
        let only_tags = Extras { vlan_tag: self.vlan_tag, ..Extras::default() };
        let only_stamps = Extras { stamps: self.stamps, ..Extras::default() };
        let lesser = [only_tags, only_stamps].into_iter().filter(move |&lesser| lesser != self);
        [self].into_iter().chain(lesser).filter(|&extras| extras != Extras::default())
    }

    pub fn calls_driver(self) -> bool {
        self.nic_time.is_some() || self.vlan_tag.is_some()
    }
}

impl Translator<'_> {
    fn stack_address(&mut self, register: u8, offset: i16) {
        self.copy(register, STACK);
        self.emit(ALU64 | ADD, register, 0, 0, offset.into());
    }

    fn adjust(&mut self, helper: i32, bytes: i32) {
        self.copy(R1, CONTEXT);
        self.emit(ALU64 | MOV, 2, 0, 0, bytes);
        self.emit(CALL, 0, 0, 0, helper);
    }

    /// Writes `body` for the case that the frame reaches past its first tag, as the verifier demands.
    fn with_tagged_header(&mut self, body: impl Fn(&mut Self)) {
        self.find_data();
        self.copy(R0, DATA);
        self.emit(ALU64 | ADD, R0, 0, 0, (MACS_LEN + TAG_LEN).into());
        self.skip_if(JUMP | JGT | FROM_REGISTER, R0, DATA_END, 0, body);
    }

    /// Makes the frame look as it did on the wire, before the classifier reads it.
    pub(super) fn insert_tag(&mut self, extras: Extras) {
        let Some(kfunc) = extras.vlan_tag else { return };
        self.emit(STORE_CONSTANT, STACK, 0, TAG, 0);
        self.emit(STORE_CONSTANT, STACK, 0, IS_INSERTED, 0);
        self.copy(R1, CONTEXT);
        self.stack_address(2, TAG);
        self.stack_address(3, TAG + 2);
        self.emit(CALL, 0, KFUNC, 0, kfunc as i32);
        self.skip_if(JUMP32 | JNE, R0, 0, 0, |this| {
            this.adjust(ADJUST_HEAD, (-TAG_LEN).into());
            this.skip_if(JUMP32 | JNE, R0, 0, 0, |this| this.with_tagged_header(Self::write_tag));
        });
    }

    /// The frame has grown by a tag's length at its front.
    fn write_tag(&mut self) {
        for offset in (0..MACS_LEN).step_by(4) {
            self.emit(LOAD, R0, DATA, offset + TAG_LEN, 0);
            self.emit(STORE, DATA, R0, offset, 0);
        }
        self.emit(LOAD | HALF, R0, STACK, TAG, 0);
        self.emit(STORE | HALF, DATA, R0, MACS_LEN, 0);
        self.emit(LOAD | HALF, R0, STACK, TAG + 2, 0);
        self.emit(TO_BIG_ENDIAN, R0, 0, 0, 16);
        self.emit(STORE | HALF, DATA, R0, MACS_LEN + 2, 0);
        self.emit(STORE_CONSTANT, STACK, 0, IS_INSERTED, 1);
    }

    /// Undoes [`insert_tag`](Self::insert_tag) for the stack, which gets the tag from the driver.
    pub(super) fn remove_tag(&mut self, extras: Extras) {
        if extras.vlan_tag.is_none() {
            return;
        }
        self.emit(LOAD, R0, STACK, IS_INSERTED, 0);
        self.skip_if(JUMP32 | JEQ, R0, 0, 0, |this| {
            this.with_tagged_header(|this| {
                for offset in (0..MACS_LEN).step_by(4).rev() {
                    this.emit(LOAD, R0, DATA, offset, 0);
                    this.emit(STORE, DATA, R0, offset + TAG_LEN, 0);
                }
                this.adjust(ADJUST_HEAD, TAG_LEN.into());
            });
        });
    }

    /// Writes a stamp as the frame's metadata, if the driver has room for that.
    pub(super) fn stamp(&mut self, extras: Extras) {
        if !extras.stamps {
            return;
        }
        self.set(X, 0);
        if let Some(kfunc) = extras.nic_time {
            self.emit(STORE_WIDE, STACK, X, NIC_TIME, 0);
            self.copy(R1, CONTEXT);
            self.stack_address(2, NIC_TIME);
            self.emit(CALL, 0, KFUNC, 0, kfunc as i32);
            self.skip_if(JUMP32 | JNE, R0, 0, 0, |this| {
                this.emit(LOAD_DOUBLE_WORD, X, STACK, NIC_TIME, 0);
            });
        }
        self.emit(CALL, 0, 0, 0, MONOTONIC_TIME);
        self.copy(A, R0);
        self.adjust(ADJUST_METADATA, -(STAMP_LEN as i32));
        self.emit(LOAD, R1, CONTEXT, METADATA, 0);
        self.emit(LOAD, DATA, CONTEXT, 0, 0);
        self.copy(R0, R1);
        self.emit(ALU64 | ADD, R0, 0, 0, STAMP_LEN as i32);
        self.skip_if(JUMP | JGT | FROM_REGISTER, R0, DATA, 0, |this| {
            this.emit(STORE_WIDE, R1, X, 0, 0);
            this.emit(STORE_WIDE, R1, A, 8, 0);
            this.emit(ALU64 | code::XOR as u8, A, 0, 0, STAMP_CHECK as i32);
            this.emit(STORE_WIDE, R1, A, 16, 0);
        });
    }
}
