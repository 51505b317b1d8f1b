//! A second implementation of the initiator, written from `docs/gateway-protocol.md`. It can send
//! any payload.

use super::{Side, key, path};
use base64::prelude::*;
use hmac::{Hmac, KeyInit, Mac};
use netslice::Time;
use netslice::wire::Builder;
use netslice_apps::esp::{Cipher, Keys, Secret};
use sha2::{Digest, Sha256};
use snow::resolvers::{CryptoResolver, DefaultResolver};

pub struct ReferencePeer {
    noise: snow::HandshakeState,
    header: Vec<u8>,
    mac_key: Vec<u8>,
}

fn expand(key: &[u8], info: &[&[u8]], len: usize) -> Vec<u8> {
    let mut out = vec![0; len];
    hkdf::Hkdf::<Sha256>::new(None, key).expand_multi_info(info, &mut out).unwrap();
    out
}

/// The frame that brings the second side a datagram.
pub fn to_second(payload: &[u8]) -> Vec<u8> {
    Builder::udp(path(1).remote, path(0).remote).payload(payload).build()
}

impl ReferencePeer {
    pub fn new(stamp: u64) -> Self {
        let own = BASE64_STANDARD.decode(key(0).to_text().expose()).unwrap();
        let peer = BASE64_STANDARD.decode(key(1).public().to_string()).unwrap();
        let mut curve = DefaultResolver.resolve_dh(&snow::params::DHChoice::Curve25519).unwrap();
        let mut shared = [0; 32];
        curve.set(&own);
        curve.dh(&peer, &mut shared).unwrap();
        let hint = expand(&shared, &[b"netslice hint", &peer], 8);
        let header = [&[0, 0, 0, 0, 1, 1, 0, 0], &hint[..], &stamp.to_be_bytes()].concat();
        let noise = snow::Builder::new("Noise_IK_25519_ChaChaPoly_SHA256".parse().unwrap());
        let noise = noise.local_private_key(&own).unwrap().remote_public_key(&peer).unwrap();
        let noise = noise.prologue(&header).unwrap().build_initiator().unwrap();
        ReferencePeer { noise, header, mac_key: expand(&shared, &[b"netslice gate"], 32) }
    }

    /// A valid payload: SPI 0x1100, one SA, and UDP encapsulation.
    pub fn offer() -> Vec<u8> {
        Self::offer_with(false)
    }

    /// The same, for a tunnel that may have `fec`. It lacks the version of that header.
    pub fn offer_with(fec: bool) -> Vec<u8> {
        let mapped = |[a, b, c, d]: [u8; 4]| [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 255, 255, a, b, c, d];
        let net = |site| Sha256::digest([&mapped([198, site, 0, 0])[..], &[24, 0]].concat());
        let end = |host| [&mapped([198, 18, 1, host])[..], &4500u16.to_be_bytes()].concat();
        let nets = [net(18), net(19)].concat();
        let ends = [end(1), end(2)].concat();
        let parts = [nets, b"aes128-gcm".into(), vec![fec.into()], vec![0; 8], vec![0], ends];
        [vec![0, 0, 0x11, 0, 1, 1], parts.map(|it| Sha256::digest(it)[..16].to_vec()).concat()]
            .concat()
    }

    pub fn noise(&mut self, payload: &[u8]) -> Vec<u8> {
        let mut message = vec![0; payload.len() + 96];
        self.noise.write_message(payload, &mut message).unwrap();
        message
    }

    pub fn envelope(&self, noise: &[u8]) -> Vec<u8> {
        let body = [&self.header, noise].concat();
        let tag =
            Hmac::<Sha256>::new_from_slice(&self.mac_key).unwrap().chain_update(&body).finalize();
        [&body, &tag.into_bytes()[..16]].concat()
    }

    /// Sends `noise` in its envelope, and returns the datagrams that come back.
    pub fn call(&self, noise: &[u8], second: &mut Side, now: Time) -> Vec<Vec<u8>> {
        second.open(&to_second(&self.envelope(noise)));
        second.control.poll(now);
        second.protect.advance(std::time::Duration::from_millis(100));
        second.protect.take(1).into_iter().map(|frame| frame[42..].to_vec()).collect()
    }

    /// Noise's key for each direction.
    pub fn split(mut self, response: &[u8]) -> [[u8; 32]; 2] {
        self.noise.read_message(&response[24..response.len() - 16], &mut [0; 100]).unwrap();
        self.noise.dangerously_get_raw_split().into()
    }

    /// The SA that we send with, and then one to receive with for each slice of the other side.
    pub fn finish(mut self, response: &[u8]) -> Vec<Keys> {
        let mut payload = [0; 100];
        self.noise.read_message(&response[24..response.len() - 16], &mut payload).unwrap();
        let (ours, theirs) = self.noise.dangerously_get_raw_split();
        let sa = |spi: u32, half: &[u8], index: u8| {
            let key =
                expand(half, &[b"netslice esp key", self.noise.get_handshake_hash(), &[index]], 20);
            let mut keys =
                Keys::new(spi + u32::from(index), Cipher::Aes128Gcm, key.into(), Secret::default());
            keys.extended = true;
            keys
        };
        let sending = sa(u32::from_be_bytes(*payload.first_chunk().unwrap()), &ours, 0);
        [sending]
            .into_iter()
            .chain((0..payload[4]).map(|index| sa(0x1100, &theirs, index)))
            .collect()
    }
}
