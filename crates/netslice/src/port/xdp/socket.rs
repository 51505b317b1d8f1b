//! Opening the socket of one queue, and explaining why the kernel will not.

use super::queue::{Setup, XdpQueue};
use super::sizing::{Sizing, TRANSMIT_RING};
use super::{Xdp, retry_while};
use crate::base::error::OrExplain;
use crate::flow_offload::RingProgress;
use crate::frame::{CountedPool, SMALL_BUFFER};
use crate::port::packet::needs_net_raw;
use crate::port::{Queue, SliceResources, drivers};
use crate::sys::xsk::{BindFlags, Socket};
use crate::sys::{errno, memory};
use crate::{Error, ErrorKind, Result};
use std::io;
use std::sync::Arc;

type SocketQueue = XdpQueue<Arc<Socket>>;

const BUSY_POLL_BUDGET: u32 = 64;
/// The frames that one system call may send in copy mode.
const TRANSMIT_BUDGET: u32 = 256;

impl Xdp {
    /// Opens a socket on `queue` in the best mode that is left. Only queue 0 may change the mode.
    /// `position` is the queue's among those of its slice.
    pub(super) fn open_socket(
        &mut self,
        resources: &mut SliceResources,
        slices: usize,
        position: usize,
        queue: usize,
    ) -> Result<(Arc<Socket>, Box<dyn Queue>)> {
        loop {
            let sizing = self.sizing(resources.index, slices);
            let pool = &mut resources.pool;
            let mut setup = self.setup(&sizing, queue);
            setup.partition = sizing.partition(position).and_then(|it| pool.buffers.partition(it));

            let umem_len = setup.indices(pool).len() * SMALL_BUFFER;
            let limit = memory::raise_lock_limit();
            let mut open = |owner: Option<&Socket>| self.bind(queue, &sizing, &setup, owner, pool);
            let attempt = || match setup.partition {
                Some(_) => open(None),
                None => resources.umems.bind(setup.bind_flags, &mut open),
            };
            let is_transient = |error: &io::Error| match errno(error) {
                libc::ENOBUFS => limit.is_none_or(|limit| limit >= umem_len as u64),
                other => other == libc::EBUSY,
            };
            let error = match retry_while(attempt, is_transient) {
                Ok((socket, mut opened)) => {
                    if self.start_busy_polling(&socket)? {
                        opened.poll_busily();
                    }
                    if let (Some(Ok(flows)), Some(first)) =
                        (self.classifier.flows(), self.classifier.first_ring())
                    {
                        let ring = first + queue as u32;
                        opened.follow_ring(RingProgress::new(&flows.table, ring, sizing.ring));
                    }
                    return Ok((socket, opened));
                }
                Err(error) => error,
            };

            let failure = self.explain(&error, queue, umem_len, limit);
            let about_mode = !matches!(errno(&error), libc::EPERM | libc::ENOBUFS | libc::EBUSY);
            let chains_only_super_frames = self.multi_buffer && !self.facts.needs_chains();
            if !about_mode || queue > 0 {
                return Err(failure);
            } else if self.zero_copy {
                self.give_up_zero_copy(failure)?;
            } else if chains_only_super_frames && errno(&error) == libc::EINVAL {
                self.multi_buffer = false;
            } else {
                return Err(failure);
            }
        }
    }

    fn setup(&self, sizing: &Sizing, queue: usize) -> Setup {
        // virtio-net adds queues for a program, and removes them with it. It then cannot release a
        // zero-copy socket on such a queue, uses the socket's memory after it is freed, and crashes Linux.
        let zero_copy = self.zero_copy && queue < self.transmit_queues;
        let may_stall = zero_copy && drivers::stalls_with_need_wakeup(&self.device.driver);
        Setup {
            partition: None,
            receive_ring: sizing.fill,
            transmit_ring: TRANSMIT_RING,
            receives: self.intake.receives(),
            bind_flags: BindFlags {
                zero_copy,
                multi_buffer: self.multi_buffer,
                need_wakeup: !may_stall,
                tx_metadata: self.facts.offloads_checksums(zero_copy),
            },
            // In generic mode the driver does not know of XDP, and leaves its offloads on.
            recognises_offloads: self.device.is_virtual() || self.generic,
            stamped: self.stamps(),
        }
    }

    /// Makes a socket and binds it, with the UMEM of `owner` or else with one of its own.
    fn bind(
        &self,
        queue: usize,
        sizing: &Sizing,
        setup: &Setup,
        owner: Option<&Socket>,
        pool: &mut CountedPool,
    ) -> io::Result<(Arc<Socket>, Box<SocketQueue>)> {
        let socket = Arc::new(Socket::open()?);
        if owner.is_none() {
            let indices = setup.indices(pool);
            let bytes = indices.start * SMALL_BUFFER..indices.end * SMALL_BUFFER;
            let chunk = pool.buffers.small_buffers().bytes();
            socket.register(pool.buffers.region(), bytes, chunk, setup.bind_flags)?;
        }
        let fill_ring = sizing.fill.max(sizing.ring).next_power_of_two();
        let rings = socket.rings(fill_ring as u32, sizing.ring as u32, TRANSMIT_RING as u32)?;
        // An older kernel keeps its own budget, and is kicked more often.
        let _ = socket.set_transmit_budget(TRANSMIT_BUDGET);
        let bind = || socket.bind(self.device.link.index, queue as u32, setup.bind_flags, owner);
        let opened = XdpQueue::open(Arc::clone(&socket), rings, setup.clone(), pool, bind)?;
        Ok((socket, opened))
    }

    /// Returns whether `busy-poll` is asked for, and can work.
    fn start_busy_polling(&mut self, socket: &Socket) -> Result<bool> {
        if !self.spec.busy_poll {
            return Ok(false);
        }
        let enabled = socket.prefer_busy_poll(BUSY_POLL_BUDGET);
        enabled.or_explain(&self.spec, "busy-poll, which needs CAP_NET_ADMIN")?;
        let driver = &self.device.driver;
        let has_napi_id = match self.facts.kernel >= (6, 14, 0) {
            true => socket.has_napi_id(),
            false => {
                !self.generic && !self.device.is_virtual() && !drivers::registers_no_napi_id(driver)
            }
        };
        let note = format!("busy-poll is left off: the driver {driver} gives AF_XDP no NAPI ID");
        if !has_napi_id && !self.notes.contains(&note) {
            self.notes.push(note);
        }
        Ok(has_napi_id)
    }

    /// The error for a socket that failed to open. `len` is the size of the UMEM, and `limit` is
    /// memlock.
    fn explain(&self, error: &io::Error, queue: usize, len: usize, limit: Option<u64>) -> Error {
        let spec = &self.spec;
        let unsupported = |cause| Error::new(spec, cause).with_kind(ErrorKind::Unsupported);
        match errno(error) {
            libc::EPERM => needs_net_raw(spec),
            libc::EAFNOSUPPORT => {
                unsupported("the kernel was built without AF_XDP".into()).fix(self.use_packet())
            }
            libc::ENOBUFS => {
                let needed = len >> 10;
                let allowed = limit.unwrap_or(u64::MAX) >> 10;
                let cause = format!(
                    "a slice locks {needed} KiB, and the memlock limit is {allowed} KiB in all"
                );
                Error::new(spec, cause)
                    .with_kind(ErrorKind::OutOfResources)
                    .fix("raise it with `ulimit -l`, or grant CAP_IPC_LOCK")
            }
            libc::EBUSY => Error::new(spec, format!("queue {queue} has another AF_XDP socket"))
                .with_kind(ErrorKind::Busy)
                .fix(format!("stop the program that holds it, or {}", self.use_packet())),
            libc::EOPNOTSUPP if self.zero_copy => {
                unsupported(format!("the driver {} has no zero-copy mode", self.device.driver))
            }
            libc::EINVAL if self.facts.needs_chains() && !self.zero_copy => {
                unsupported(format!("an MTU of {} needs Linux 6.6", self.device.link.mtu))
                    .fix(self.use_packet())
            }
            _ => Error::io(spec, format!("bind to queue {queue}"), error),
        }
    }

    /// Closes the sockets, and waits until their queues can be bound again. Until then the NIC may
    /// still write to the UMEM.
    pub(super) fn await_release(self, region: &memory::Region) {
        drop(self.classifier);
        for queue in self.bound {
            let bind = || {
                let socket = Socket::open()?;
                let bind_flags = BindFlags::default();
                socket.register(region, 0..rustix::param::page_size(), SMALL_BUFFER, bind_flags)?;
                let _rings = socket.rings(1, 1, 1)?;
                socket.bind(self.device.link.index, queue as u32, bind_flags, None)
            };
            let _ = retry_while(bind, |error| errno(error) == libc::EBUSY);
        }
    }
}
