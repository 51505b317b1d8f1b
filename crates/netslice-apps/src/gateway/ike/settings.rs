//! The settings of a tunnel whose keys come from IKE.

use super::proposal::id;
use super::{Identity, Proposals};
use crate::common::esp::{Cipher, Secret};
use netslice::Result;
use std::time::Duration;

/// The settings of IKEv2 for one tunnel.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Ike {
    /// The pre-shared key.
    pub psk: Secret,
    /// By default, our outer address.
    pub local_id: Option<Identity>,
    /// By default, the peer's outer address.
    pub remote_id: Option<Identity>,
    /// The proposals for the IKE SA.
    pub proposals: Proposals,
    /// The proposals for child SAs.
    pub esp_proposals: Proposals,
    /// The IKE SA is rekeyed within this time.
    pub ike_rekey_time: Duration,
    /// A child SA is rekeyed within this time.
    pub rekey_time: Duration,
    /// A child SA is also rekeyed after sending this many bytes.
    pub rekey_bytes: u64,
    /// A peer that is not heard for this long is taken for dead.
    pub liveness_timeout: Duration,
    /// Whether the WAN cannot carry bare ESP.
    pub requires_udp: bool,
}

impl Ike {
    /// The default settings. The times are below the hour and the eight hours that many peers allow.
    pub fn new(psk: Secret) -> Result<Self> {
        Ok(Ike {
            psk,
            local_id: None,
            remote_id: None,
            proposals: Proposals::default_for_ike()?,
            esp_proposals: Proposals::default_for_esp()?,
            ike_rekey_time: Duration::from_secs(4 * 3600),
            rekey_time: Duration::from_secs(50 * 60),
            rekey_bytes: 1 << 36,
            liveness_timeout: Duration::from_secs(30),
            requires_udp: false,
        })
    }

    /// A cipher that adds as much to a packet as any that may be negotiated.
    pub(crate) fn bulkiest_cipher(&self) -> Cipher {
        match self.esp_proposals.longest_integrity() {
            None => Cipher::Aes128Gcm,
            Some(id::SHA256_128) => Cipher::Aes128CbcSha256,
            Some(id::SHA384_192) => Cipher::Aes128CbcSha384,
            Some(_) => Cipher::Aes128CbcSha512,
        }
    }
}
