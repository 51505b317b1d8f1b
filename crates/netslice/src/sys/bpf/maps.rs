//! The BPF maps that our programs share with us, each with the types of its key and its value.

use super::{Attributes, OBJECT_INFO};
use crate::sys::memory::Mapping;
use std::ffi::CString;
use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use zerocopy::{Immutable, IntoBytes};

const MAP_CREATE: u32 = 0;
const MAP_LOOKUP: u32 = 1;
const MAP_UPDATE: u32 = 2;
const MAP_DELETE: u32 = 3;
const OBJECT_GET: u32 = 7;

const MAP_TYPE_HASH: u32 = 1;
const MAP_TYPE_ARRAY: u32 = 2;
const MAP_TYPE_PERCPU_ARRAY: u32 = 6;
const MAP_TYPE_LPM_TRIE: u32 = 11;
const MAP_TYPE_XSKMAP: u32 = 17;

const NO_PREALLOC: u32 = 1;
const MMAPABLE: u32 = 1 << 10;

fn create_map<Key, Value>(kind: u32, entries: u32, flags: u32) -> io::Result<OwnedFd> {
    let mut attributes = Attributes::new()
        .word(kind)
        .word(size_of::<Key>() as u32)
        .word(size_of::<Value>() as u32)
        .word(entries)
        .word(flags)
        .word(0) // inner_map_fd
        .word(0) // numa_node
        .name();
    // SAFETY: no pointer is passed.
    unsafe { attributes.create(MAP_CREATE) }
}

/// The key of a [`PrefixMap`].
#[derive(Debug)]
#[repr(C)]
pub struct PrefixKey {
    /// The prefix length, counted over `table` and `address` together.
    pub bits: u32,
    pub table: u32,
    pub address: [u8; 16],
}

impl PrefixKey {
    pub const TABLE_BITS: u32 = 32;
}

/// An LPM trie, which maps the longest matching prefix to a 32-bit value.
#[derive(Debug)]
pub struct PrefixMap(pub OwnedFd);

impl PrefixMap {
    pub fn new(entries: u32) -> io::Result<Self> {
        create_map::<PrefixKey, u32>(MAP_TYPE_LPM_TRIE, entries, NO_PREALLOC).map(PrefixMap)
    }

    pub fn insert(&self, key: &PrefixKey, value: u32) -> io::Result<()> {
        let mut entry = Attributes::new().fd(&self.0).pointer(key).pointer(&value);
        // SAFETY: the key and the value have the map's types.
        unsafe { entry.call(MAP_UPDATE) }.map(drop)
    }

    pub fn remove(&self, key: &PrefixKey) -> io::Result<()> {
        // SAFETY: the key has the map's type.
        match unsafe { Attributes::new().fd(&self.0).pointer(key).call(MAP_DELETE) } {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => Ok(()),
        }
    }
}

/// An XSKMAP: the AF_XDP socket of each receive queue.
#[derive(Debug)]
pub struct SocketMap(pub OwnedFd);

impl SocketMap {
    pub fn new(queues: u32) -> io::Result<Self> {
        create_map::<u32, u32>(MAP_TYPE_XSKMAP, queues, 0).map(SocketMap)
    }

    /// Opens a map that another program has pinned, and returns how many queues it has room for.
    /// If the object is no XSKMAP, the error is `InvalidData`.
    pub fn open_pinned(path: &Path) -> io::Result<(Self, u32)> {
        let path = CString::new(path.as_os_str().as_bytes())?;
        // SAFETY: the path ends with a NUL.
        let object = unsafe { Attributes::new().pointer(path.as_ptr()).create(OBJECT_GET) }?;
        // The start of `struct bpf_map_info`. A program or a link may have the same type number.
        let mut info = [0u32; 5];
        let mut query = Attributes::new().fd(&object).word(20).pointer(&raw mut info);
        // SAFETY: the kernel writes at most 20 bytes, and follows no pointer, since all array
        // lengths in them are zero.
        unsafe { query.call(OBJECT_INFO) }?;
        match info {
            [MAP_TYPE_XSKMAP, _, 4, 4, entries] => Ok((SocketMap(object), entries)),
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    }

    pub fn insert(&self, queue: u32, socket: impl AsFd) -> io::Result<()> {
        let socket = socket.as_fd().as_raw_fd();
        let mut entry = Attributes::new().fd(&self.0).pointer(&queue).pointer(&socket);
        // SAFETY: the key and the value have the map's four bytes each.
        unsafe { entry.call(MAP_UPDATE) }.map(drop)
    }
}

/// One counter, spread over cache lines so that CPUs do not share one.
#[derive(Debug)]
pub struct Counter(pub OwnedFd);

impl Counter {
    pub const LINES: usize = 64;
    pub const LINE: usize = 64;

    pub fn new() -> io::Result<Self> {
        create_map::<u32, [u8; Counter::LINES * Counter::LINE]>(MAP_TYPE_ARRAY, 1, 0).map(Counter)
    }

    pub fn read(&self) -> io::Result<u64> {
        let key = 0u32;
        let mut value = [0u64; Self::LINES * Self::LINE / 8];
        let mut entry = Attributes::new().fd(&self.0).pointer(&key).pointer(&raw mut value);
        // SAFETY: the key and the value have the map's sizes.
        unsafe { entry.call(MAP_LOOKUP) }?;
        Ok(value.iter().sum())
    }
}

/// A hash map from a key to the number of a slot in an array.
#[derive(Debug)]
pub struct SlotMap<Key>(pub OwnedFd, PhantomData<Key>);

impl<Key: IntoBytes + Immutable> SlotMap<Key> {
    pub fn new(entries: u32) -> io::Result<Self> {
        Ok(SlotMap(create_map::<Key, u32>(MAP_TYPE_HASH, entries, NO_PREALLOC)?, PhantomData))
    }

    pub fn insert(&self, key: &Key, slot: u32) -> io::Result<()> {
        let mut entry = Attributes::new().fd(&self.0).pointer(key).pointer(&slot);
        // SAFETY: the key and the value have the map's types.
        unsafe { entry.call(MAP_UPDATE) }.map(drop)
    }

    /// The only error would be that the key is not there.
    pub fn remove(&self, key: &Key) {
        // SAFETY: the key has the map's type.
        let _ = unsafe { Attributes::new().fd(&self.0).pointer(key).call(MAP_DELETE) };
    }
}

/// An array of which each CPU has a copy. Each element is `WORDS` counters.
#[derive(Debug)]
pub struct PerCpuArray<const WORDS: usize>(pub OwnedFd);

impl<const WORDS: usize> PerCpuArray<WORDS> {
    pub fn new(len: u32) -> io::Result<Self> {
        create_map::<u32, [u64; WORDS]>(MAP_TYPE_PERCPU_ARRAY, len, 0).map(PerCpuArray)
    }

    /// For each of the first `count` elements, its sum over all CPUs.
    pub fn sums(&self, count: u32) -> io::Result<Vec<[u64; WORDS]>> {
        // A container may show CPUs of its own in sysfs, so this has room for the largest `NR_CPUS`.
        let mut copies = vec![[0u64; WORDS]; 8192];
        let sum = |index: u32| {
            let value = copies.as_mut_ptr();
            let mut entry = Attributes::new().fd(&self.0).pointer(&index).pointer(value);
            // SAFETY: the kernel writes one element for each possible CPU, and there is room for more.
            unsafe { entry.call(MAP_LOOKUP) }?;
            Ok(std::array::from_fn(|word| copies.iter().map(|copy| copy[word]).sum()))
        };
        (0..count).map(sum).collect()
    }
}

/// An array that is mapped into our memory, so that we read and write it without system calls.
#[derive(Debug)]
pub struct SharedArray<const WORDS: usize> {
    /// `None` for one that no program will use.
    pub map: Option<OwnedFd>,
    mapping: Mapping,
    len: usize,
}

impl<const WORDS: usize> SharedArray<WORDS> {
    pub fn new(len: usize) -> io::Result<Self> {
        let map = create_map::<u32, [u64; WORDS]>(MAP_TYPE_ARRAY, len as u32, MMAPABLE)?;
        let mapping = Mapping::of(&map, 0, len * size_of::<[u64; WORDS]>())?;
        Ok(SharedArray { map: Some(map), mapping, len })
    }

    /// The same in ordinary memory.
    pub fn private(len: usize) -> io::Result<Self> {
        let mapping = Mapping::anonymous(len * size_of::<[u64; WORDS]>())?;
        Ok(SharedArray { map: None, mapping, len })
    }

    #[inline]
    pub fn elements(&self) -> &[[AtomicU64; WORDS]] {
        // SAFETY: they are mapped for as long as `self` lives, and any bits are a valid atomic.
        unsafe { std::slice::from_raw_parts(self.mapping.at(0, self.len).as_ptr(), self.len) }
    }
}
