//! The socket options by which legacy iptables is read.

use super::{errno, socket};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

const GET_INFO: i32 = 64;
const GET_ENTRIES: i32 = 65;
const NAME_LEN: usize = 32;
const HOOKS: usize = 5;
/// `struct ipt_getinfo` has the name and then these words.
const INFO_WORDS: usize = 1 + 2 * HOOKS + 2;
/// `struct ipt_get_entries` has the name and the size before the entries.
const ENTRIES_START: usize = 40;
const STANDARD_TABLES: [&str; 5] = ["raw", "mangle", "nat", "filter", "security"];

/// A built-in chain, by the offsets of its entries.
pub struct BuiltInChain {
    /// One of `NF_INET_*`.
    pub number: u32,
    pub first_entry: usize,
    pub policy_entry: usize,
}

/// A table in the kernel's binary format.
pub struct RawTable {
    pub name: String,
    pub hooks: Vec<BuiltInChain>,
    pub entries: Vec<u8>,
}

/// The tables of one family in the calling thread's network namespace.
pub fn read(ipv6: bool) -> io::Result<Vec<RawTable>> {
    let (list, family, level) = if ipv6 {
        ("ip6_tables_names", AddressFamily::INET6, libc::IPPROTO_IPV6)
    } else {
        ("ip_tables_names", AddressFamily::INET, libc::IPPROTO_IP)
    };
    // Querying a missing table creates it, so names are guessed only if the list is unreadable.
    let names = match std::fs::read_to_string(format!("/proc/thread-self/net/{list}")) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => String::new(),
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => possible_tables(ipv6),
        names => names?,
    };
    let mut tables = Vec::new();
    for name in names.split_whitespace() {
        let socket = socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
        loop {
            match read_table(&socket, level, name) {
                Ok(table) => tables.push(table),
                // The table was replaced between the two calls.
                Err(error) if errno(&error) == libc::EAGAIN => continue,
                Err(error) if errno(&error) == libc::ENOENT => {}
                Err(error) => return Err(error),
            }
            break;
        }
    }
    Ok(tables)
}

/// The names of the tables that may exist. Where iptables is a module, a table exists only if its
/// own module is loaded.
fn possible_tables(ipv6: bool) -> String {
    let is_loaded =
        |module: String| Path::new("/sys/module").join(module).join("initstate").exists();
    let family = if ipv6 { "ip6" } else { "ip" };
    let is_modular = is_loaded(format!("{family}_tables"));
    let may_exist = |table: &&str| !is_modular || is_loaded(format!("{family}table_{table}"));
    STANDARD_TABLES.into_iter().filter(may_exist).collect::<Vec<_>>().join(" ")
}

fn read_table(socket: &OwnedFd, level: i32, name: &str) -> io::Result<RawTable> {
    let request = |len: usize| {
        let mut bytes: Vec<u8> = name.bytes().take(NAME_LEN - 1).collect();
        bytes.resize(len, 0);
        bytes
    };
    let mut info = request(NAME_LEN + 4 * INFO_WORDS);
    socket::exchange_option(socket, level, GET_INFO, &mut info)?;
    let words = info[NAME_LEN..].as_chunks().0;
    let word = |index: usize| u32::from_ne_bytes(words[index]);

    let size = word(INFO_WORDS - 1);
    let mut entries = request(ENTRIES_START + size as usize);
    entries[NAME_LEN..NAME_LEN + 4].copy_from_slice(&size.to_ne_bytes());
    socket::exchange_option(socket, level, GET_ENTRIES, &mut entries)?;
    let hooks = (0..HOOKS).filter(|hook| word(0) >> hook & 1 == 1).map(|hook| BuiltInChain {
        number: hook as u32,
        first_entry: word(1 + hook) as usize,
        policy_entry: word(1 + HOOKS + hook) as usize,
    });
    Ok(RawTable {
        name: name.into(),
        hooks: hooks.collect(),
        entries: entries.split_off(ENTRIES_START),
    })
}
