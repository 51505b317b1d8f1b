//! The interfaces that a file being written describes, and which of them each frame belongs to.

use super::annotations::{self, Annotations};
use netslice_wire::capture::{Format, Interface, LinkType};
use std::sync::Arc;

/// What a frame says about its interface.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Origin {
    /// A number from [`annotations`].
    pub interface: u16,
    pub link_type: LinkType,
    /// The packet's own FCS length, if it has options.
    pub fcs_len: Option<u8>,
}

/// Shared by the slices and the writing thread. A record's interface is its index here.
#[derive(Default)]
pub struct Interfaces {
    /// Each interface with its number in [`annotations`].
    listed: Vec<(u16, Arc<Interface>)>,
}

impl Interfaces {
    /// For a capture from a device, whose file is to be readable before the first frame.
    pub fn of_device(link_type: LinkType) -> Self {
        Interfaces { listed: vec![(annotations::NONE, Interface::new(link_type).into())] }
    }

    /// The interfaces from index `first` on.
    pub fn since(&self, first: usize) -> impl Iterator<Item = Arc<Interface>> {
        self.listed.iter().skip(first).map(|(_, interface)| Arc::clone(interface))
    }

    /// The index for a frame of `origin`. The error says why the format has none for it.
    pub fn index_of(
        &mut self,
        origin: Origin,
        format: Format,
        known: &Annotations,
    ) -> Result<u32, String> {
        if format == Format::Pcap {
            self.check_only_one(origin, known)?;
            return Ok(0);
        }
        if let Some(index) = self.find(origin.interface, origin.link_type) {
            return Ok(index);
        }
        if origin.interface == annotations::NONE {
            self.listed.push((annotations::NONE, Interface::new(origin.link_type).into()));
        }
        // The interfaces before it in its section come first, so that it keeps its number.
        let end = self.listed.len();
        let mut number = origin.interface;
        while let Some(listed) = known.interface(number) {
            if self.find(number, listed.interface.link_type).is_some() {
                break;
            }
            self.listed.push((number, Arc::clone(&listed.interface)));
            number = listed.previous;
        }
        self.listed[end..].reverse();
        Ok(self.listed.len().saturating_sub(1) as u32)
    }

    fn find(&self, number: u16, link_type: LinkType) -> Option<u32> {
        let is_it = |(its_number, interface): &(u16, Arc<Interface>)| {
            *its_number == number && interface.link_type == link_type
        };
        self.listed.iter().position(is_it).map(|index| index as u32)
    }

    /// The header of a pcap file gives the link type and the FCS of all its packets.
    fn check_only_one(&mut self, origin: Origin, known: &Annotations) -> Result<(), String> {
        let interface_fcs = known.interface(origin.interface).map_or(0, |it| it.interface.fcs_len);
        let mut wanted = Interface::new(origin.link_type);
        wanted.fcs_len = origin.fcs_len.unwrap_or(interface_fcs);
        let Some((_, only)) = self.listed.first() else {
            self.listed.push((annotations::NONE, wanted.into()));
            return Ok(());
        };
        if only.link_type != wanted.link_type {
            Err(format!(
                "pcap cannot hold both link types {} and {}",
                only.link_type, wanted.link_type
            ))
        } else if only.fcs_len != wanted.fcs_len {
            Err("pcap cannot hold packets with and without an FCS".into())
        } else {
            Ok(())
        }
    }
}
