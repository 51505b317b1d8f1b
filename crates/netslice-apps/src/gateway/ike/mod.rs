//! IKEv2 (RFC 7296) with pre-shared keys. It has no I/O and no clock: datagrams and the time come in, and
//! datagrams and the keys of ESP go out. Section numbers in this module are those of RFC 7296.
//!
//! | Module | Does |
//! |---|---|
//! | `message`, `proposal`, `selector`, `identity` | Read and write the payloads |
//! | `keys`, `key_exchange` | Derive keys, and encrypt and authenticate messages |
//! | `sa`, `fragments`, `nat` | Carry requests and responses reliably over one IKE SA |
//! | `responder`, `half_open` | Answer callers until they have authenticated, within bounds |
//! | `connection` | Keeps one tunnel's IKE SAs and child SAs, and runs their exchanges |

mod connection;
mod failure;
mod fragments;
mod half_open;
mod identity;
mod key_exchange;
mod keys;
mod message;
mod nat;
mod proposal;
mod responder;
mod sa;
mod selector;
mod settings;
mod spelling;
#[cfg(test)]
mod tests;

pub use connection::Connection;
pub use identity::Identity;
pub use responder::Responder;
pub use selector::SelectorPair;
pub use settings::Ike;
pub use spelling::Proposals;

use super::Path;
use super::messages::{Outgoing, PollContext};
use message::{Header, exchange};
use std::net::SocketAddr;

/// The port on which IKE begins. With a NAT it moves to the port of ESP in UDP.
pub const PORT: u16 = 500;
/// On that other port, IKE is told from ESP by this (RFC 3948 §2.2).
const NON_ESP_MARKER: [u8; 4] = [0; 4];

/// Of a pair of values, the initiator's comes first.
const INITIATOR: usize = 0;
const RESPONDER: usize = 1;

/// The UDP endpoints of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Endpoints {
    pub local: SocketAddr,
    pub remote: SocketAddr,
}

impl Endpoints {
    pub fn path(self) -> Path {
        Path { local: self.local.ip(), remote: self.remote }
    }

    /// Whether `datagram` answers an `IKE_SA_INIT`.
    pub fn is_first_answer(self, datagram: &[u8]) -> bool {
        let header = message_in(datagram, self.local.port()).and_then(Header::parse);
        header.is_some_and(|it| it.exchange == exchange::IKE_SA_INIT && it.is_response)
    }

    fn send(self, message: &[u8], context: &mut PollContext<'_>) {
        let marker: &[u8] = if self.local.port() == PORT { &[] } else { &NON_ESP_MARKER };
        context.outgoing.push(Outgoing::Ike(self, [marker, message].concat()));
    }
}

/// The message in a datagram for `local_port`, if it has the header of any version of IKE.
pub fn message_in(datagram: &[u8], local_port: u16) -> Option<&[u8]> {
    let message =
        if local_port == PORT { datagram } else { datagram.strip_prefix(&NON_ESP_MARKER)? };
    Header::parse(message).map(|_| message)
}

/// The SPI of the end that has begun the message's IKE SA.
pub fn initiator_spi(message: &[u8]) -> u64 {
    message.first_chunk().copied().map_or(0, u64::from_be_bytes)
}

/// Handles a message for any of the gateway's `connections`.
pub fn receive(
    message: &[u8],
    from: Endpoints,
    responder: &mut Responder,
    connections: &mut [&mut Connection],
    context: &mut PollContext<'_>,
) {
    let Some(header) = Header::parse(message) else { return };
    if !header.is_version_2() {
        return responder.refuse_version(header, from, connections, context);
    }
    if header.exchange == exchange::IKE_SA_INIT && !header.is_response {
        return responder.on_init(header, message, from, connections, context);
    }
    let Some(index) = connections.iter().position(|it| it.has_sa_of(header)) else {
        return responder.on_auth(header, message, from, connections, context);
    };
    if header.exchange == exchange::IKE_SA_INIT {
        let in_use: Vec<_> = connections.iter().flat_map(|it| it.identities()).collect();
        connections[index].on_init_response(header, message, &in_use, context);
    } else {
        connections[index].receive(header, message, from, context);
    }
}
