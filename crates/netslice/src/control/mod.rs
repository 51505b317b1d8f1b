//! The control socket of a running tool, which `netslice ctl` and `top` talk to. Not a stable
//! interface: use those tools.
//!
//! A client sends one line of JSON, and gets one for each [`Reply`].

mod client;
mod metrics;
mod name;
mod serve;
mod server;

pub use crate::engine::Answer;
pub use crate::engine::trace::PacketTrace;
pub use client::{Instance, Session};
pub(crate) use name::NameLock;
pub(crate) use server::Server;

use crate::graph::Mapping;
use crate::{Remapped, Status, Summary};
use serde::{Deserialize, Serialize};

/// The extension of a control socket's file name.
const SUFFIX: &str = "ctl";

/// What a client asks for.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum Request {
    Stats,
    Health,
    Commands,
    Command {
        stage: Option<String>,
        words: Vec<String>,
    },
    Map {
        stage: String,
        mapping: Mapping,
    },
    Trace {
        filter: Option<String>,
        count: u16,
    },
    /// Captures an edge, or without one the dropped packets.
    Capture {
        edge: Option<String>,
        filter: Option<String>,
        count: Option<u64>,
    },
    Stop,
}

/// What the server answers.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum Reply {
    Stats(Box<Summary>),
    /// The stage, usage and help of each command.
    Commands(Vec<[String; 3]>),
    Health(Status),
    Answers(Vec<Answer>),
    Mapped(Remapped),
    /// A trace or capture has started. It lasts until the client shuts down its side of the socket.
    Watching,
    /// One packet's trace. Earlier releases call this `story` on the socket, so that name stays.
    #[serde(rename = "story")]
    Trace(PacketTrace),
    /// This many bytes of pcapng follow.
    Bytes(usize),
    Done {
        packets: u64,
        lost: u64,
    },
    Error(crate::Error),
}
