//! Sets and verdict maps.

use super::objects::{number, value_of, verdict};
use super::{Operand, Verdict};
use crate::sys::netlink::nftables::attributes::*;
use crate::sys::netlink::{attribute, attributes};
use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

const SET_EXPRESSION: u16 = 17;
const SET_EXPRESSIONS: u16 = 18;
const SET_HANDLE: u16 = 16;
const SET_DATA_TYPE: u16 = 6;
const VERDICT_TYPE: u32 = 0xffff_ff00;
const ELEMENT_DATA: u16 = 2;
const ELEMENT_TIMEOUT: u16 = 4;
const ELEMENT_EXPIRATION: u16 = 5;
const ELEMENT_EXPRESSION: u16 = 7;
const ELEMENT_KEY_END: u16 = 10;
const ELEMENT_EXPRESSIONS: u16 = 11;

static NEXT_VERSION: AtomicU64 = AtomicU64::new(0);

/// What identifies an element. The end of an interval sorts before a start with the same bytes.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    /// Empty for the catch-all element. For a concatenation of ranges, the first key and then the last.
    bytes: Box<[u8]>,
    is_start: bool,
}

#[derive(Debug)]
struct Element {
    /// `None` in a set, and for `continue` in a map.
    verdict: Option<Box<Verdict>>,
    expires: Option<Instant>,
}

/// A set, or a map of which only the keys and the verdicts are kept.
#[derive(Debug)]
pub struct Set {
    pub(super) handle: u64,
    pub(super) key_len: usize,
    is_interval: bool,
    has_verdicts: bool,
    default_timeout: Option<Duration>,
    /// Whether packets change the set, or its elements have limits or quotas. Only the kernel then
    /// knows what a lookup gives.
    pub is_opaque: bool,
    /// No other set, and no other state of this one, has had this number.
    pub version: u64,
    elements: BTreeMap<Key, Element>,
    pub(super) next_expiry: Option<Instant>,
}

fn milliseconds(all: &[u8], kind: u16) -> Option<Duration> {
    Some(Duration::from_millis(u64::from_be_bytes(*attribute(all, kind)?.first_chunk()?)))
}

/// Whether a set or an element has an expression other than a counter.
fn has_state(all: &[u8], single: u16, list: u16) -> bool {
    let listed = attributes(attribute(all, list).unwrap_or_default()).map(|(_, entry)| entry);
    let mut expressions = listed.chain(attribute(all, single));
    expressions.any(|expression| attribute(expression, EXPRESSION_NAME) != Some(b"counter\0"))
}

impl Set {
    /// An empty set, from the attributes of `NFT_MSG_NEWSET`.
    pub(super) fn decode(set: &[u8]) -> Option<Self> {
        const SET_TIMEOUT: u16 = 11;
        let flags = number(set, SET_FLAGS).unwrap_or(0) as i32;
        Some(Set {
            handle: super::objects::handle(set, SET_HANDLE)?,
            key_len: number(set, SET_KEY_LEN)? as usize,
            is_interval: flags & libc::NFT_SET_INTERVAL != 0,
            has_verdicts: number(set, SET_DATA_TYPE) == Some(VERDICT_TYPE),
            default_timeout: milliseconds(set, SET_TIMEOUT),
            is_opaque: has_state(set, SET_EXPRESSION, SET_EXPRESSIONS),
            version: NEXT_VERSION.fetch_add(1, Relaxed),
            elements: BTreeMap::new(),
            next_expiry: None,
        })
    }

    /// How many elements there are. A range counts twice.
    pub fn len(&self) -> usize {
        self.elements.len()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.elements.is_empty()
    }

    pub(super) fn clear(&mut self) {
        self.elements.clear();
    }

    /// Applies the attributes of `NFT_MSG_NEWSETELEM` or `NFT_MSG_DELSETELEM`.
    pub(super) fn apply(&mut self, message: &[u8], deletes: bool) {
        self.version = NEXT_VERSION.fetch_add(1, Relaxed);
        for (_, element) in attributes(attribute(message, SET_ELEMENTS).unwrap_or_default()) {
            let ends = [ELEMENT_KEY, ELEMENT_KEY_END].map(|kind| value_of(element, kind));
            let flags = number(element, ELEMENT_FLAGS).unwrap_or(0) as i32;
            let key = Key {
                bytes: ends.map(Option::unwrap_or_default).concat().into(),
                is_start: flags & libc::NFT_SET_ELEM_INTERVAL_END == 0,
            };
            if deletes {
                self.elements.remove(&key);
            } else if self.insert(key, element).is_none() {
                self.is_opaque = true;
            }
        }
    }

    fn insert(&mut self, key: Key, element: &[u8]) -> Option<()> {
        if has_state(element, ELEMENT_EXPRESSION, ELEMENT_EXPRESSIONS) {
            return None;
        }
        let verdict = match attribute(element, ELEMENT_DATA) {
            Some(data) if self.has_verdicts => verdict(data)?.map(Box::new),
            _ => None,
        };
        let lifetime = match milliseconds(element, ELEMENT_EXPIRATION) {
            // A timeout of zero exempts an element from the set's own.
            None if key.is_start => milliseconds(element, ELEMENT_TIMEOUT)
                .or(self.default_timeout)
                .filter(|timeout| !timeout.is_zero()),
            remaining => remaining,
        };
        let expires = lifetime.and_then(|lifetime| Instant::now().checked_add(lifetime));
        self.next_expiry = self.next_expiry.into_iter().chain(expires).min();
        self.elements.insert(key, Element { verdict, expires });
        Some(())
    }

    /// Removes the elements that have timed out, of which the kernel sends no notification. Returns
    /// whether any was due.
    pub(super) fn expire(&mut self, now: Instant) -> bool {
        if self.next_expiry.is_none_or(|next| next > now) {
            return false;
        }
        // The end of an interval has no timeout of its own, and goes with its start.
        let mut follows_expired = false;
        self.elements.retain(|key, element| {
            let is_expired = element.expires.is_some_and(|expires| expires <= now);
            let is_orphan = std::mem::replace(&mut follows_expired, is_expired) && !key.is_start;
            !is_expired && !is_orphan
        });
        // Each expiry makes the set be compiled again, so those of one second are taken together.
        let earliest = self.elements.values().filter_map(|element| element.expires).min();
        self.next_expiry = earliest.map(|earliest| earliest.max(now + Duration::from_secs(1)));
        self.version = NEXT_VERSION.fetch_add(1, Relaxed);
        true
    }

    /// The verdicts of a map's elements.
    pub fn verdicts(&self) -> impl Iterator<Item = &Verdict> {
        let elements = self.elements.values().take_while(|_| self.has_verdicts);
        elements.filter_map(|element| element.verdict.as_deref())
    }

    /// The verdict of the element `*`, if there is that element. It matches when no other does.
    pub fn catch_all(&self) -> Option<Option<&Verdict>> {
        let (key, element) = self.elements.first_key_value()?;
        key.bytes.is_empty().then_some(element.verdict.as_deref())
    }

    /// Calls `each` for every element but the catch-all, with its range for each operand of `key`
    /// and its verdict.
    pub fn for_each<'set>(
        &'set self,
        key: &[Operand],
        mut each: impl FnMut(&[RangeInclusive<u128>], Option<&'set Verdict>),
    ) {
        let mut ranges = Vec::new();
        let mut elements = self.elements.iter().peekable();
        while let Some((Key { bytes, is_start }, element)) = elements.next() {
            let Some((first, last)) = bytes.split_at_checked(self.key_len) else { continue };
            ranges.clear();
            match key {
                _ if !is_start => continue,
                // Such an interval reaches up to the next element, or else to the highest number.
                [operand] if self.is_interval && last.is_empty() => {
                    let after = elements.peek().map(|(next, _)| operand.number(&next.bytes));
                    let end = after.map_or(operand.max(), |after| after.saturating_sub(1));
                    ranges.push(operand.number(first)..=end);
                }
                _ => {
                    let last = if last.is_empty() { first } else { last };
                    let mut offset = 0;
                    for operand in key {
                        let read =
                            |key: &[u8]| operand.number(key.get(offset..).unwrap_or_default());
                        ranges.push(read(first)..=read(last));
                        offset += operand.len.next_multiple_of(4);
                    }
                }
            }
            each(&ranges, element.verdict.as_deref());
        }
    }

    /// Whether the kernel's idea of this set's ranges differs from an order of `key`'s numbers.
    pub(super) fn has_ranges_in_host_order(&self, key: &[Operand]) -> bool {
        matches!(key, [operand] if self.is_interval && operand.is_host_order)
    }
}
