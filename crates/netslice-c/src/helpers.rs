//! Checksums, and longest-prefix match.

use crate::boundary::*;
use netslice::Error;
use netslice::wire::{Packet, Prefix, checksum};
use netslice_apps::router::{PrefixReader, PrefixTable};
use std::ffi::c_int;
use std::net::IpAddr;
use std::sync::Mutex;

#[unsafe(no_mangle)]
unsafe extern "C" fn netslice_checksum(data: *const u8, length: usize) -> u16 {
    // SAFETY: the header asks for `length` bytes.
    !checksum::sum(unsafe { array(data, length) }.unwrap_or_default())
}

#[unsafe(no_mangle)]
extern "C" fn netslice_checksum_update(checksum: u16, old: u16, new: u16) -> u16 {
    checksum::update(checksum, old, new)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn netslice_fix_checksums(data: *mut u8, length: usize) -> c_int {
    call(|| {
        // SAFETY: the header asks for `length` bytes.
        let packet = Packet::parse(unsafe { array_mut(data, length) }?);
        packet.map_err(|error| Error::new("the frame", error))?.recompute_checksums();
        Ok(0)
    })
}

/// `netslice_lpm`. Lookups use the reader, and so take no lock.
struct Lpm {
    reader: PrefixReader,
    table: Mutex<PrefixTable>,
}

fn prefix(text: &Text) -> Outcome<Prefix> {
    let text = text.get()?;
    Ok(text.parse().map_err(|error| Error::new(format!("`{text}`"), error))?)
}

#[unsafe(no_mangle)]
extern "C" fn netslice_lpm_new(out: Out<Handle<Lpm>>) -> c_int {
    let make = || {
        let table = PrefixTable::new();
        Ok(Lpm { reader: table.reader(), table: table.into() })
    };
    call_void(|| Handle::make(out, make))
}

#[unsafe(no_mangle)]
extern "C" fn netslice_lpm_add(table: Handle<Lpm>, text: Text, value: u32) -> c_int {
    call_void(|| Ok(try_exclusive(&table.get()?.table)?.insert(prefix(&text)?, value)?))
}

#[unsafe(no_mangle)]
extern "C" fn netslice_lpm_remove(table: Handle<Lpm>, text: Text) -> c_int {
    call(|| Ok(try_exclusive(&table.get()?.table)?.remove(prefix(&text)?)?.into()))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn netslice_lpm_lookup(
    table: Handle<Lpm>,
    address: *const u8,
    length: usize,
) -> c_int {
    call(|| {
        // SAFETY: the header asks for `length` bytes.
        let bytes = unsafe { array(address, length) }?;
        let address = <[u8; 4]>::try_from(bytes)
            .map(IpAddr::from)
            .or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from));
        let address = address.map_err(|_| Failure::Misuse("an address has 4 or 16 bytes"))?;
        Ok(table.get()?.reader.lookup(address) as c_int)
    })
}

#[unsafe(no_mangle)]
extern "C" fn netslice_lpm_free(table: Handle<Lpm>) -> c_int {
    call_void(|| table.take(|lpm| is_idle(&lpm.table)).map(drop))
}
