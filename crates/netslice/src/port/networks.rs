//! Sets of IP networks that may change while ports are open.

use crate::{Error, Result};
use netslice_wire::Prefix;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

/// Something that is told when a set changes.
pub(super) trait Subscriber: Send + Sync {
    fn networks_changed(&self) -> Result<()>;
}

/// A set of networks for an [`Intake`](super::Intake) or a [`Claim`](super::Claim). Its clones are
/// the same set.
///
/// ```
/// use netslice::port::{Claim, Networks};
///
/// let remote = Networks::new(&["198.19.0.0/16".parse()?])?;
/// let claim = Claim::from_set(&remote);
/// // Later, while ports with that claim are open:
/// remote.replace(&["198.19.0.0/16".parse()?, "2001:db8:2::/48".parse()?])?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Default)]
pub struct Networks(Arc<NetworksInner>);

#[derive(Default)]
struct NetworksInner {
    prefixes: Mutex<Arc<[Prefix]>>,
    subscribers: Mutex<Vec<Weak<dyn Subscriber>>>,
    /// A constant set cannot be changed, so it equals any other constant set with these prefixes.
    is_constant: bool,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Networks {
    /// The most prefixes that a set holds.
    pub const MAX: usize = 65_536;

    /// A set of these prefixes.
    pub fn new(prefixes: &[Prefix]) -> Result<Self> {
        let set = Self::default();
        set.replace(prefixes)?;
        Ok(set)
    }

    pub(super) fn constant(prefixes: &[Prefix]) -> Self {
        let prefixes = Mutex::new(prefixes.into());
        Networks(Arc::new(NetworksInner {
            prefixes,
            is_constant: true,
            ..NetworksInner::default()
        }))
    }

    /// Changes the set. When this returns, every port uses the new prefixes, and those that are in
    /// both the old and the new set have matched throughout. It makes system calls, so call it from
    /// a control thread.
    pub fn replace(&self, prefixes: &[Prefix]) -> Result<()> {
        if prefixes.len() > Self::MAX {
            let cause = format!("there are {}, and the limit is {}", prefixes.len(), Self::MAX);
            return Err(Error::new("the networks", cause).fix("aggregate them"));
        }
        *lock(&self.0.prefixes) = prefixes.into();
        let subscribers: Vec<_> =
            lock(&self.0.subscribers).iter().filter_map(Weak::upgrade).collect();
        // One port's failure must not keep the change from the others.
        let outcomes: Vec<_> =
            subscribers.iter().map(|subscriber| subscriber.networks_changed()).collect();
        outcomes.into_iter().collect()
    }

    /// The current prefixes.
    pub fn prefixes(&self) -> Arc<[Prefix]> {
        Arc::clone(&lock(&self.0.prefixes))
    }

    pub(super) fn subscribe(&self, subscriber: Weak<dyn Subscriber>) {
        let mut subscribers = lock(&self.0.subscribers);
        subscribers.retain(|other| other.strong_count() > 0);
        subscribers.push(subscriber);
    }
}

impl PartialEq for Networks {
    fn eq(&self, other: &Self) -> bool {
        let are_constant = self.0.is_constant && other.0.is_constant;
        Arc::ptr_eq(&self.0, &other.0) || (are_constant && self.prefixes() == other.prefixes())
    }
}

impl Eq for Networks {}

/// Shows the first few prefixes.
impl fmt::Display for Networks {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 8;
        let prefixes = self.prefixes();
        let shown: Vec<_> = prefixes.iter().take(SHOWN).map(Prefix::to_string).collect();
        match prefixes.len() {
            0 => write!(out, "no network"),
            1..=SHOWN => write!(out, "{}", shown.join(" ")),
            all => write!(out, "{} and {} more", shown.join(" "), all - SHOWN),
        }
    }
}

impl fmt::Debug for Networks {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Networks({self})")
    }
}
