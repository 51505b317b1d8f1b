//! The engine: the threads that run a graph. Each slice is one, and stages may be given more.
//!
//! To follow a packet, start at [`worker::Worker::step`], and go on to [`dispatcher`].

// The data path, on each thread.
mod dispatcher;
mod offload;
mod ordered;
mod replica;
mod ring;
mod steering;
mod worker;

// What the threads do together.
mod barrier;
mod budget;
mod coordinator;
mod remap;
mod shutdown;

// A run as it is started, driven and seen from outside.
mod auto;
mod handle;
mod harness;
mod health;
mod launch;
mod running;
mod summary;
mod threads;
pub(crate) mod trace;

pub use crate::port::TestPort;
pub use coordinator::Answer;
pub(crate) use handle::Engine;
pub use harness::Harness;
pub(crate) use launch::launch;
pub use remap::Remapped;
pub(crate) use ring::{Doorbell, RingConsumer, RingProducer, ring};
pub use running::{Finished, Running, Stopper, start};
pub use summary::{AutoSummary, PortSummary, ReplicaSummary, StageSummary, Summary, ThreadSummary};
