//! Why an exchange has failed, in words for `ctl tunnels` and as the notification for the peer.

use super::identity::Identity;
use super::message::{Malformed, Notify, notify};
use super::proposal::Proposal;
use super::selector::SelectorPair;
use super::spelling::show;

/// What has gone wrong, with the values of both sides where they are known.
#[derive(Clone)]
pub struct Failure {
    pub cause: &'static str,
    pub detail: String,
}

impl Failure {
    pub(super) fn new(cause: &'static str) -> Self {
        Failure { cause, detail: String::new() }
    }

    pub(super) fn malformed() -> Self {
        Self::new("a message of the peer is malformed, or lacks a payload")
    }

    pub(super) fn proposals(cause: &'static str, ours: &[Proposal], theirs: &[Proposal]) -> Self {
        Failure { cause, detail: format!("ours: {}; the peer's: {}", show(ours), show(theirs)) }
    }

    pub(super) fn identity(cause: &'static str, ours: &Identity, theirs: &Identity) -> Self {
        Failure { cause, detail: format!("ours: {ours}; the peer's: {theirs}") }
    }

    pub(super) fn selectors(ours: &SelectorPair, theirs: &SelectorPair) -> Self {
        let detail = format!("ours: {ours}; the peer's: {theirs}");
        Failure { cause: "the traffic selectors do not overlap", detail }
    }

    /// For an error that the peer has sent. It does not say what the peer would accept.
    pub(super) fn reported(error: &Notify, offered: String) -> Self {
        let cause = match error.kind {
            notify::NO_PROPOSAL_CHOSEN | notify::INVALID_KE_PAYLOAD => {
                "the peer accepts none of our proposals"
            }
            notify::AUTHENTICATION_FAILED => "the peer refuses our pre-shared key or our identity",
            notify::TS_UNACCEPTABLE | notify::SINGLE_PAIR_REQUIRED => {
                "the peer refuses our traffic selectors"
            }
            notify::NO_ADDITIONAL_SAS => "the peer allows no more child SAs",
            _ => "the peer has sent an error",
        };
        Failure { cause, detail: format!("notification {}; ours: {offered}", error.kind) }
    }
}

/// Our answer to a request that we do not grant.
pub struct Refusal {
    pub error: Notify,
    /// `None` if it is part of the ordinary course of things.
    pub failure: Option<Failure>,
}

impl Refusal {
    pub fn new(kind: u16, failure: Failure) -> Self {
        Refusal { error: Notify::new(kind, &[]), failure: Some(failure) }
    }

    /// Asks the peer to try again later (§2.25).
    pub fn for_now() -> Self {
        Refusal { error: Notify::new(notify::TEMPORARY_FAILURE, &[]), failure: None }
    }

    /// Asks for a key exchange in `group` (§1.2).
    pub fn wants_group(group: u16) -> Self {
        Refusal {
            error: Notify::new(notify::INVALID_KE_PAYLOAD, &group.to_be_bytes()),
            failure: None,
        }
    }
}

impl From<Malformed> for Refusal {
    fn from(malformed: Malformed) -> Self {
        Refusal { error: malformed.into(), failure: Some(Failure::malformed()) }
    }
}
