//! AES-CBC (RFC 3602) with an HMAC of SHA-2 (RFC 4868).

use super::{HEADER, Wiped};
use aes::cipher::{BlockCipherEncrypt, BlockModeDecrypt, InnerIvInit, KeyInit};
use aes::{Aes128, Aes256, Block};
use ring::hmac;
use subtle::ConstantTimeEq;

pub const BLOCK: usize = 16;
/// How many packets are encrypted together. In CBC each block waits for the one before it, so it
/// takes several packets to fill the AES-NI pipeline.
pub const INTERLEAVED_PACKETS: usize = 8;

#[expect(clippy::large_enum_variant, reason = "it is in a box")]
enum Aes {
    Bits128(Aes128),
    Bits256(Aes256),
}

/// The expanded keys of one SA.
pub struct Cbc {
    aes: Aes,
    /// The HMAC is ring's, which also has vector code for CPUs without SHA instructions.
    hmac: Wiped<hmac::Key>,
}

impl Cbc {
    pub fn new(key: &[u8], algorithm: hmac::Algorithm, auth_key: &[u8]) -> Option<Self> {
        let aes = Aes128::new_from_slice(key).map(Aes::Bits128);
        let aes = aes.or_else(|_| Aes256::new_from_slice(key).map(Aes::Bits256));
        let [key, blank] = [auth_key, &[]].map(|key| hmac::Key::new(algorithm, key));
        Some(Cbc { aes: aes.ok()?, hmac: Wiped::new(key, blank) })
    }

    /// Encrypts several packets in step. Each of `packets` is an IV followed by its blocks.
    pub fn encrypt(&self, packets: &mut [&mut [[u8; BLOCK]]; INTERLEAVED_PACKETS]) {
        let mut chained = [Block::default(); INTERLEAVED_PACKETS];
        for (last, packet) in chained.iter_mut().zip(&*packets) {
            *last = packet.first().copied().unwrap_or_default().into();
        }
        let width =
            packets.iter().rposition(|packet| !packet.is_empty()).map_or(0, |last| last + 1);
        // The AES code runs a partial group one block at a time, which is faster only for one or
        // two packets.
        let width = if width > 2 { INTERLEAVED_PACKETS } else { width };
        for step in 1..packets.iter().map(|packet| packet.len()).max().unwrap_or(0) {
            for (last, packet) in chained.iter_mut().zip(&*packets) {
                if let Some(block) = packet.get(step) {
                    *last = std::array::from_fn::<_, BLOCK, _>(|at| last[at] ^ block[at]).into();
                }
            }
            match &self.aes {
                Aes::Bits128(aes) => aes.encrypt_blocks(&mut chained[..width]),
                Aes::Bits256(aes) => aes.encrypt_blocks(&mut chained[..width]),
            }
            for (last, packet) in chained.iter().zip(&mut *packets) {
                if let Some(block) = packet.get_mut(step) {
                    *block = (*last).into();
                }
            }
        }
    }

    /// Decrypts in place. `packet` is an ESP packet without its ICV.
    pub fn decrypt(&self, packet: &mut [u8]) {
        let Some([iv, blocks @ ..]) =
            packet.get_mut(HEADER..).map(|rest| Block::slice_as_chunks_mut(rest).0)
        else {
            return;
        };
        match &self.aes {
            Aes::Bits128(aes) => ::cbc::Decryptor::inner_iv_init(aes, iv).decrypt_blocks(blocks),
            Aes::Bits256(aes) => ::cbc::Decryptor::inner_iv_init(aes, iv).decrypt_blocks(blocks),
        }
    }

    /// `high` is the half of an extended sequence number that is authenticated but not sent.
    fn hmac(&self, packet: &[u8], high: Option<u32>) -> hmac::Tag {
        let mut hmac = hmac::Context::with_key(&self.hmac);
        hmac.update(packet);
        if let Some(high) = high {
            hmac.update(&high.to_be_bytes());
        }
        hmac.sign()
    }

    pub fn sign(&self, packet: &[u8], high: Option<u32>, icv: &mut [u8]) {
        icv.copy_from_slice(&self.hmac(packet, high).as_ref()[..icv.len()]);
    }

    /// The candidate for the high half of the sequence number with which `packet` is authentic. The
    /// packet itself is hashed only once.
    pub fn find_high_half(
        &self,
        packet: &[u8],
        mut candidates: impl Iterator<Item = u32>,
        icv: &[u8],
    ) -> Option<u32> {
        let mut hashed = hmac::Context::with_key(&self.hmac);
        hashed.update(packet);
        candidates.find(|high| {
            let mut hmac = hashed.clone();
            hmac.update(&high.to_be_bytes());
            hmac.sign().as_ref()[..icv.len()].ct_eq(icv).into()
        })
    }

    /// Checks the ICV in constant time.
    pub fn is_signed(&self, packet: &[u8], high: Option<u32>, icv: &[u8]) -> bool {
        self.hmac(packet, high).as_ref()[..icv.len()].ct_eq(icv).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_interleaved_packet_matches_case_2_of_rfc_3602() {
        let cbc = Cbc::new(
            &0xc286696d887c9aa0611bbb3e2025a45a_u128.to_be_bytes(),
            hmac::HMAC_SHA256,
            &[0; 32],
        )
        .unwrap();
        let iv = 0x562e17996d093d28ddb3ba695a2e6f58_u128;
        let plain = [iv, 0x000102030405060708090a0b0c0d0e0f, 0x101112131415161718191a1b1c1d1e1f];
        let sealed = [iv, 0xd296cd94c2cccf8a3a863028b5e1dc0a, 0x7586602d253cfff91b8266bea6d61ab1];
        let [plain, sealed] = [plain, sealed].map(|blocks| blocks.map(u128::to_be_bytes));
        let mut packets = [plain; INTERLEAVED_PACKETS];
        cbc.encrypt(&mut packets.each_mut().map(|blocks| &mut blocks[..]));
        assert_eq!(packets, [sealed; INTERLEAVED_PACKETS]);
        let mut packet = [&[0; HEADER], sealed.as_flattened()].concat();
        cbc.decrypt(&mut packet);
        assert_eq!(&packet[HEADER..], plain.as_flattened());
    }

    #[test]
    fn case_auth256_1_of_rfc_4868() {
        let mut icv = [0; 16];
        Cbc::new(&[0; 16], hmac::HMAC_SHA256, &[0x0b; 32]).unwrap().sign(
            b"Hi There",
            None,
            &mut icv,
        );
        assert_eq!(icv, 0x198a607eb44bfbc69903a0f1cf2bbdc5_u128.to_be_bytes());
    }
}
