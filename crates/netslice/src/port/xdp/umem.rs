//! Which socket's UMEM a new socket shares.
//!
//! A UMEM takes its bind flags from its first socket, so a zero-copy NIC cannot share one with a
//! copy-only device. The pool is then registered once for each set of bind flags. The memory is the same,
//! so forwarding between the two still only moves descriptors.

use crate::sys::xsk::{BindFlags, Socket};
use std::io;
use std::sync::{Arc, Weak};

/// The sockets of one slice that have registered its pool.
pub struct Umems<S = Socket>(Vec<(BindFlags, Weak<S>)>);

impl<S> Umems<S> {
    pub fn new() -> Self {
        Umems(Vec::new())
    }

    /// Calls `open` with the socket to share with, or with none if it has to register the pool.
    /// `open` must make a new socket each time, because a failed bind spoils a socket and its UMEM.
    pub fn bind<T>(
        &mut self,
        bind_flags: BindFlags,
        open: impl FnOnce(Option<&S>) -> io::Result<(Arc<S>, T)>,
    ) -> io::Result<(Arc<S>, T)> {
        let mut fitting = self.0.iter().filter(|(owners, _)| *owners == bind_flags);
        let owner = fitting.find_map(|(_, socket)| socket.upgrade());
        let (socket, queue) = open(owner.as_deref())?;
        if owner.is_none() {
            self.0.push((bind_flags, Arc::downgrade(&socket)));
        }
        Ok((socket, queue))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sockets_share_a_umem_only_with_a_live_one_with_the_same_bind_flags() {
        let bind_flags = |zero_copy| BindFlags { zero_copy, ..BindFlags::default() };
        let mut umems = Umems::new();
        let mut bind = |name: &'static str, zero_copy, works| {
            let failure = io::Error::from_raw_os_error(libc::EOPNOTSUPP);
            let open = |owner: Option<&&'static str>| {
                if works { Ok((Arc::new(name), owner.copied())) } else { Err(failure) }
            };
            umems.bind(bind_flags(zero_copy), open)
        };
        assert!(bind("failed", true, false).is_err());
        let (nic, shared_with) = bind("nic", true, true).unwrap();
        assert_eq!(shared_with, None);
        let (_veth, shared_with) = bind("veth", false, true).unwrap();
        assert_eq!(shared_with, None);
        assert_eq!(bind("second nic", true, true).unwrap().1, Some("nic"));
        assert_eq!(bind("second veth", false, true).unwrap().1, Some("veth"));
        drop(nic);
        assert_eq!(bind("third nic", true, true).unwrap().1, None);
    }
}
