//! Slices: shares of the machine that have nothing in common that is written per packet.
//!
//! A slice is queue *i* of every port, a pool, and the CPUs to run on. In DPDK's terms it is an
//! lcore with its own queues and mempool.

// `SliceIo` is one thread's packet I/O. It is declared in `io.rs`, and `receive.rs`, `transmit.rs`
// and `poll.rs` each add one of its jobs. The engine drives it, and so does the public `Slice`.
mod backpressure;
mod channels;
mod epoll;
mod idle;
mod io;
mod own_loop;
mod plan;
mod poll;
mod pools;
mod port_queues;
mod port_set;
mod receive;
mod topology;
mod transmit;
mod tune;

pub use crate::options::Placement;
pub use crate::sys::cpuset::CpuSet;
pub(crate) use backpressure::{Congestion, KEPT_HANDOFF_BACKLOG, Overflow, RING_BACKLOG};
pub(crate) use idle::{IdlePolicy, Spinning};
pub(crate) use io::{IoCounts, SliceIo};
pub use own_loop::{Alarm, Ports, Slice};
pub use plan::{Plan, SlicePlan};
pub(crate) use pools::MIN_RING;
pub(crate) use port_set::{PortRequest, PortSet};
pub(crate) use tune::queue_interrupts;
